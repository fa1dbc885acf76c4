//! Divides a model among several cards, and says whether an optional card pays.
//!
//! Each card gets feed-forward networks in proportion to the VRAM that it has for them. So all fit if any division does,
//! and otherwise each card caches the same share of its own, and streams the rest over its own PCIe link.

use outcore_memory::{Account, Bytes, Plan};
use outcore_ops::layout::PAGE;
use outcore_ops::{FeedForward, Graph, Op, SplitGraph};
use outcore_vulkan::{Features, Gpu};

use crate::error::{Error, cause_of};
use crate::load::{PlanInputs, USUAL_RATES, has_portable_bits};
use crate::model::Model;
use crate::notice::Notice;
use crate::options::{Device, Options};
use crate::runner::ModelRunner;
use crate::runtime::{DRIVER_BYTES, ModelDevice, Runtime, Share};

/// Of a card's budget, one part in this many is taken to go to KV and scratch.
const WORKING_SHARE: usize = 8;
/// How many times faster an optional card must make decoding.
const WORTHWHILE: f64 = 1.1;

/// A model whose other cards have been planned, and the part that is left for the first.
pub(crate) struct Division {
    pub first: Model,
    pub other_cards: Vec<ModelRunner>,
}

/// What a model's runners are planned within.
#[derive(Clone, Copy)]
pub(crate) struct Divider<'a> {
    pub runtime: &'a Runtime,
    pub model: &'a Model,
    pub options: &'a Options,
    pub limit: Share,
    /// The most rows of logits that a step gives, unless the options' requests decide that.
    pub outputs: Option<usize>,
}

impl Division {
    pub fn most_ubatch(&self) -> usize {
        self.other_cards.iter().map(|card| card.plan().ubatch).min().unwrap_or(usize::MAX)
    }

    /// Makes the other cards those of the first part's runner.
    pub fn join(self, first: &mut ModelRunner) -> Result<(), Error> {
        if self.other_cards.is_empty() {
            return Ok(());
        }
        self.other_cards.iter().for_each(|card| card.lease.serve(&first.lease, Account::OtherCards));
        first.other_cards = self.other_cards;
        first.replan(first.inputs())
    }
}

impl Divider<'_> {
    pub fn divide(self, notices: &mut Vec<Notice>) -> Result<Division, Error> {
        let whole = self.whole();
        let Some(first) = self.runtime.device_for(self.options).gpu else { return Ok(whole) };
        let cards = self.runtime.cards().beside(&first);
        if cards.is_empty() {
            return Ok(whole);
        }
        let open = |notices: &mut Vec<Notice>| -> Result<Vec<Gpu>, Error> {
            let open = |(position, &card)| self.runtime.cards().open_other(position, card, self.options, notices);
            cards.iter().enumerate().map(open).collect()
        };
        if cards.iter().any(|card| !card.is_optional) {
            return self.among(open(notices)?);
        }

        let alone = self.plan_first(&whole).ok();
        if alone.as_ref().is_some_and(|runner| runner.plan().overflow() == Bytes::ZERO) {
            return Ok(whole);
        }
        let alone = alone.map_or(Outlook { decode_tok_s: 0.0, ubatch: 0 }, |runner| Outlook::of(&runner));
        let pin_limit = self.runtime.cards().pin_limit();
        let gpus = open(&mut Vec::new()).inspect_err(|error| {
            let name = Device::Vulkan(cards[0].index).to_string();
            notices.push(Notice::CardLeftOut { name, cause: cause_of(error) });
        });
        Ok(gpus.ok().and_then(|gpus| self.among_if_better(gpus, alone)).unwrap_or_else(|| {
            self.runtime.cards().set_pin_limit(pin_limit);
            whole
        }))
    }

    pub fn whole(self) -> Division {
        Division { first: self.model.clone(), other_cards: Vec::new() }
    }

    fn among_if_better(self, gpus: Vec<Gpu>, alone: Outlook) -> Option<Division> {
        let division = self.among(gpus).ok()?;
        let mut runner = self.plan_first(&division).ok()?;
        runner.other_cards = division.other_cards;
        let together = Outlook::of(&runner);
        let pays = together.decode_tok_s >= WORTHWHILE * alone.decode_tok_s && 2 * together.ubatch >= alone.ubatch;
        // The bits of an answer must not follow the budgets, as the choice of cards does.
        (pays && !needs_shared_arithmetic(&runner))
            .then(|| Division { other_cards: std::mem::take(&mut runner.other_cards), ..division })
    }

    /// A model that may take only a part of the first card's budget may take the same part of each other's.
    fn limit_on(self, device: &ModelDevice) -> Share {
        let cards = self.runtime.cards();
        let first = cards.vram_budget(&self.runtime.device_for(self.options));
        let part = cards.vram_budget(device).in_proportion(self.limit.vram, first);
        Share { vram: if self.limit.vram < first { part } else { Share::UNLIMITED.vram }, ..self.limit }
    }

    fn plan_first(self, division: &Division) -> Result<ModelRunner, Error> {
        let Self { runtime, options, limit, outputs, .. } = self;
        let inputs = PlanInputs {
            rates: USUAL_RATES,
            contexts: 1,
            most_ubatch: division.most_ubatch(),
            ..PlanInputs::new(runtime, &division.first, options, outputs.unwrap_or(options.outputs()))
        };
        ModelRunner::new(runtime, runtime.device_for(options), limit, division.first.clone(), options.clone(), inputs)
    }

    fn among(self, gpus: Vec<Gpu>) -> Result<Division, Error> {
        let Self { runtime, model, options, limit, .. } = self;
        let graph = &model.graph;
        let networks = graph.feed_forwards();
        if networks.len() < gpus.len() {
            let found = format!("{} cards for a model with {} layers to share", gpus.len() + 1, networks.len());
            return Err(Error::option("--device", found, "fewer cards"));
        }
        let devices: Vec<ModelDevice> = gpus.into_iter().map(ModelDevice::gpu).collect();
        let room_of = |device: &ModelDevice| {
            let offer = runtime.lease(device, self.limit_on(device)).offer();
            let free = if offer.vram.is_some() { offer.reach().vram } else { offer.reach().ram }.as_usize();
            free - free / WORKING_SHARE
        };
        let first = runtime.device_for(options);
        let staying = graph.weight_bytes() - networks.iter().map(|network| network.weight_bytes).sum::<usize>();
        let rooms: Vec<usize> = devices.iter().map(room_of).collect();
        let shares = share_out(&networks, room_of(&first).saturating_sub(staying), &rooms);
        let SplitGraph { first: first_graph, others } = graph.split(&shares);

        // Each card leaves to the cards after it, of which the first card is the last, their share of RAM.
        let offer = runtime.lease(&first, limit).offer();
        let mut free = Share { pinned: offer.pinned - offer.taken.pinned, ..offer.reach() };
        let mut unplanned_bytes = Bytes::of(graph.weight_bytes());
        let mut other_cards = Vec::new();
        for (later_cards, (device, part)) in (1..=devices.len() as u64).rev().zip(devices.into_iter().zip(others)) {
            let later_bytes = unplanned_bytes - Bytes::of(part.weight_bytes());
            let drivers = Bytes(DRIVER_BYTES.0 * later_cards);
            let later_ram = free.ram.saturating_sub(drivers).in_proportion(later_bytes, unplanned_bytes);
            // Where pinned RAM is scarce, most of it goes to what any card needs, so each gets the same.
            let later_pinned = Bytes(free.pinned.0 / (later_cards + 1) * later_cards);
            let part = model.part(part);
            let plan_leaving = |eighths: u64| {
                let [ram, pinned] = [later_ram, later_pinned].map(|later| Bytes(later.0 / 8 * eighths));
                self.plan_other(
                    device.clone(),
                    part.clone(),
                    free.saturating_sub(Share { vram: Bytes::ZERO, ram, pinned }),
                )
            };
            // A card that needs more than its share takes little more than it needs.
            let planned =
                (1..=8).rev().find_map(|eighths| plan_leaving(eighths).ok()).map_or_else(|| plan_leaving(0), Ok);
            let card =
                planned.map_err(|cause| Error::OnCard { name: device.name(options.isa(), 1), cause: cause.into() })?;
            free = free.saturating_sub(card.lease.held());
            unplanned_bytes = later_bytes;
            other_cards.push(card);
        }
        Ok(Division { first: model.part(first_graph), other_cards })
    }

    /// A card takes a step's tokens as one sequence, whatever they are. Its first plan has only the RAM of `room`.
    fn plan_other(self, device: ModelDevice, part: Model, room: Share) -> Result<ModelRunner, Error> {
        let Self { runtime, options, outputs, .. } = self;
        let limit = self.limit_on(&device);
        let outputs = outputs.unwrap_or(options.outputs());
        let most_tokens = options.context.map_or(usize::MAX, |context| context.saturating_mul(options.parallel));
        let tokens = options.ubatch.unwrap_or(Plan::LARGEST_UBATCH).min(most_tokens).max(outputs);
        // Its failures are not those of `auto`'s first card, which moves to the CPU.
        let asked = device.gpu.as_ref().map_or(Device::Cpu, |gpu| Device::Vulkan(gpu.description().index));
        let options = Options {
            device: asked,
            context: Some(tokens),
            parallel: 1,
            pages: None,
            expected_tokens: 0,
            ..options.clone()
        };
        let inputs = PlanInputs {
            tokenizer: Bytes::ZERO,
            requests: Bytes::ZERO,
            host_buffers: Bytes::of(tokens * widths_in_transit(&part.graph) * size_of::<f32>()),
            driver: DRIVER_BYTES,
            may_spill: false,
            vram_pages: Some(tokens.div_ceil(PAGE)),
            ..PlanInputs::new(runtime, &part, &options, outputs)
        };
        let mut runner = ModelRunner::new(runtime, device, Share { vram: limit.vram, ..room }, part, options, inputs)?;
        runner.limit = limit;
        runner.lease.limit = limit;
        // The first card's steps count on this size from now on.
        runner.options.ubatch = Some(runner.plan().ubatch);
        runner.promise_context();
        Ok(runner)
    }
}

/// What a usual desktop would make of a runner's plans.
#[derive(Clone, Copy)]
struct Outlook {
    decode_tok_s: f64,
    /// Prefill reads the weights outside VRAM once for so many tokens.
    ubatch: usize,
}

impl Outlook {
    fn of(runner: &ModelRunner) -> Self {
        let decode_tok_s = runner.estimate(USUAL_RATES.with_usual_disk(), 1, 0, None).decode_tok_s;
        Self { decode_tok_s, ubatch: runner.plan().ubatch }
    }
}

/// A bound on the floats of each token that the buffers of a part's link hold. Each buffer grows to the widest value.
fn widths_in_transit(part: &Graph) -> usize {
    let is_received = |op: &Op| matches!(op, Op::Receive { .. });
    let widest =
        part.ops.iter().zip(&part.values).filter(|(op, _)| is_received(op)).map(|(_, shape)| shape.width).max();
    let at_once = part.ops.split(|op| !is_received(op)).map(<[Op]>::len).max();
    widest.unwrap_or(0) * at_once.unwrap_or(0)
}

/// The networks of each other card: the last ones, and at least one. The rooms are bytes of VRAM.
fn share_out<'a>(mut networks: &'a [FeedForward], first_room: usize, rooms: &[usize]) -> Vec<&'a [FeedForward]> {
    let mut shares = Vec::new();
    for (card, &room) in rooms.iter().enumerate().rev() {
        let all_room = first_room as f64 + rooms[..=card].iter().map(|&room| room as f64).sum::<f64>();
        let all_bytes: usize = networks.iter().map(|network| network.weight_bytes).sum();
        let mut wanted = all_bytes as f64 * room as f64 / all_room.max(1.0);
        let is_wanted = |network: &&FeedForward| {
            wanted -= network.weight_bytes as f64;
            wanted > -0.5 * network.weight_bytes as f64
        };
        let count = networks.iter().rev().take_while(is_wanted).count().clamp(1, networks.len() - card);
        let (earlier, own) = networks.split_at(networks.len() - count);
        shares.push(own);
        networks = earlier;
    }
    shares.reverse();
    shares
}

/// Whether 16-bit matrices would give other bits on one of the other cards than on the first. All else that those
/// compute has the same bits everywhere.
fn needs_shared_arithmetic(runner: &ModelRunner) -> bool {
    let arithmetic = |card: &ModelRunner| {
        card.device
            .with_own_bits()
            .map(|gpu| (gpu.description().name.clone(), gpu.description().driver.clone(), gpu.features()))
    };
    let has_own_bits =
        |card: &&ModelRunner| !card.model.graph.matrices.iter().all(|matrix| has_portable_bits(matrix.kind));
    runner.other_cards.iter().filter(has_own_bits).any(|card| arithmetic(card) != arithmetic(runner))
}

/// Has unlike cards use the arithmetic that they share, if they must. Returns whether they must plan again.
pub(crate) fn share_arithmetic(runner: &mut ModelRunner) -> bool {
    if !needs_shared_arithmetic(runner) {
        return false;
    }
    let without_float_units = |device: &mut ModelDevice| {
        let Some(gpu) = &device.gpu else { return };
        *device = ModelDevice::gpu(gpu.with_features(Features { float_matrices: false, ..gpu.features() }));
    };
    runner.other_cards.iter_mut().for_each(|card| without_float_units(&mut card.device));
    without_float_units(&mut runner.device);
    runner.notices.push(Notice::SharedArithmetic);
    true
}

#[cfg(test)]
mod tests {
    use outcore_formats::BlockType;
    use outcore_ops::probe::Probe;

    use super::*;

    #[test]
    fn cards_get_networks_by_their_room_and_at_least_one() {
        let networks = Probe { kinds: vec![BlockType::Q8_0; 12], ..Probe::default() }.graph().feed_forwards();
        let counts =
            |first, rooms: &[usize]| Vec::from_iter(share_out(&networks, first, rooms).iter().map(|it| it.len()));
        assert_eq!(counts(100, &[100]), [6]);
        assert_eq!(counts(100, &[200, 300]), [4, 6]);
        assert_eq!(counts(0, &[1, 1000]), [1, 11]);
        assert_eq!(counts(1000, &[0]), [1]);
    }
}
