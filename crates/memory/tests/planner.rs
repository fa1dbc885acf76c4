//! The planner's promises, on seeded models and budgets.

use std::collections::BTreeMap;

use outcore_formats::BlockType;
use outcore_memory::{
    Account, Bottleneck, Budgets, Bytes, ContextSource, Demand, Entry, ExpertCache, ExpertUses, KvWrite, PageTable,
    Phase, Plan, PlanError, Rates, Slab, Storage, plan,
};
use outcore_ops::Random;
use outcore_ops::probe::Probe;
use outcore_ops::{
    DeviceId, Error, Graph, Limits, Memories, MemoryId, Misses, Needs, Page, Path, Place, SlabId, SlabOwner, Tier,
};

const PLENTY: Bytes = Bytes::mib(1 << 20);

const SERVER: Rates = Rates {
    vram: Some(3e12),
    link: Some(46e9),
    cpu: Some(70e9),
    together: Some([37e9, 60e9]),
    disk: Some(1.3e9),
    op_seconds: 0.0,
    handover_seconds: 15e-6,
};
/// PCIe 3, and two channels of DDR4 that PCIe takes little from.
const DESKTOP: Rates = Rates {
    vram: Some(400e9),
    link: Some(12e9),
    cpu: Some(42e9),
    together: Some([11e9, 37e9]),
    handover_seconds: 40e-6,
    ..SERVER
};

struct Case {
    graph: Graph,
    context: Option<usize>,
    ubatch: Option<usize>,
    sequences: usize,
    expected: usize,
    rates: Rates,
}

struct Slabs(BTreeMap<SlabId, (MemoryId, usize)>);

impl Storage for Slabs {
    fn allocate(&mut self, Slab { id, memory, bytes }: Slab) -> Result<(), Error> {
        assert!(self.0.insert(id, (memory, bytes)).is_none());
        Ok(())
    }

    fn release(&mut self, _: SlabId) -> Result<(), Error> {
        unreachable!()
    }

    fn copy(&mut self, _: Page, _: Page) -> Result<(), Error> {
        Ok(())
    }
}

fn needs(limits: Limits) -> Needs {
    Needs {
        scratch: 3000 * limits.tokens + 7 * limits.context + 500 * limits.kv_offload.staging_pages,
        exchange: 900 * (limits.tokens + limits.outputs),
    }
}

fn card(vram: Bytes) -> Budgets {
    Budgets {
        memories: Memories::gpu(DeviceId(0)),
        owner: SlabOwner::unique(),
        vram: Some(vram),
        ram: PLENTY,
        pinned: PLENTY,
        disk: Bytes::ZERO,
        vram_is_ram: false,
        max_allocation: PLENTY,
    }
}

fn loaded_experts(plan: &Plan) -> ExpertCache {
    let mut experts = plan.layout.first_load(&[]).experts;
    experts.promote(0);
    experts.finish_promotions();
    experts
}

fn assert_apart(mut extents: Vec<(Place, usize)>) {
    extents.sort();
    assert!(extents.windows(2).all(|pair| pair[0].0.after(pair[0].1) <= pair[1].0));
}

impl Case {
    fn new(kinds: Vec<BlockType>, width: usize, experts: Option<(usize, usize)>, vocabulary: usize) -> Self {
        let probe = Probe { kinds, width, query_heads: 8, experts, vocabulary, ..Probe::default() };
        Self {
            graph: Graph { context: 20_000, ..probe.graph() },
            context: None,
            ubatch: None,
            sequences: 1,
            expected: 0,
            rates: Rates::default(),
        }
    }

    fn seeded(random: &mut Random) -> (Self, Budgets) {
        let kinds = (0..1 + random.below(5)).map(|_| BlockType::ALL[random.below(BlockType::ALL.len())]).collect();
        let experts = (random.below(2) == 0).then(|| (2 + random.below(9), 2));
        let case = Self {
            context: (random.below(2) == 0).then(|| 1 + (random.below(3000) << random.below(4))),
            expected: random.below(2) * random.below(30_000),
            ubatch: (random.below(3) == 0).then(|| 1 + random.below(300)),
            sequences: 1 + random.below(3),
            rates: [Rates::default(), Rates { handover_seconds: 0.0, ..SERVER }, DESKTOP][random.below(3)],
            ..Self::new(kinds, 256 << random.below(2), experts, 1 + random.below(3000))
        };
        let case_asks = case.context.is_some();
        let budgets = Budgets {
            vram: (random.below(4) > 0).then(|| Bytes::of(random.below(40 << 20))),
            ram: Bytes::of(random.below(120 << 20) >> random.below(4)),
            disk: Bytes::of(random.below(2) * random.below(200 << 20)),
            vram_is_ram: random.below(3) == 0,
            max_allocation: Bytes::of((3 << 20) + random.below(7 << 20)),
            ..card(PLENTY)
        };
        (case, Budgets { disk: if case_asks { budgets.disk } else { Bytes::ZERO }, ..budgets })
    }

    fn plan(&self, budgets: Budgets) -> Result<Plan, PlanError> {
        let Self { ref graph, context, ubatch, sequences, expected, rates } = *self;
        let overhead = &[Entry { tier: Tier::Ram, account: Account::Process, bytes: Bytes(12_345) }];
        let budgets = if budgets.vram.is_some() { budgets } else { Budgets { memories: Memories::CPU, ..budgets } };
        plan(
            Demand {
                graph,
                needs: &needs,
                rates,
                cpu_takes: &|kind| kind != BlockType::BF16,
                cpu_attends: false,
                overhead,
                context,
                ubatch,
                most_ubatch: usize::MAX,
                sequences,
                contexts: sequences,
                pages: None,
                vram_pages: None,
                drafts: 0,
                expected,
                min_room_pages: usize::MAX,
                outputs: sequences,
            },
            budgets,
        )
    }

    /// Every extent that a phase uses, with its length. Rows from disk count once for each staging buffer.
    fn extents(
        &self,
        plan: &Plan,
        Phase { limits, placement, weight_staging }: &Phase,
        experts: &ExpertCache,
    ) -> Vec<(Place, usize)> {
        let Needs { scratch, exchange } = needs(*limits);
        let mut extents = vec![(placement.scratch, scratch), (placement.exchange, exchange)];
        extents.extend(weight_staging.iter().flat_map(|it| it.buffers.map(|buffer| (buffer, it.bytes_each))));
        extents.extend(placement.pageable.pinned_staging.iter().map(|&buffer| (buffer, placement.pageable.bytes_each)));
        extents.extend(placement.vectors.iter().zip(&self.graph.vectors).map(|(&place, v)| (place, 4 * v.length)));
        let mut streamed: Vec<Vec<(Place, usize)>> = Vec::new();
        for product in self.graph.matmul_groups() {
            let mut from_disk = Vec::new();
            for id in product.matrices {
                let (matrix, runs) = (&self.graph.matrices[id.0], &placement.matrices[id.0]);
                assert!(runs.iter().flat_map(|run| run.strips.clone()).eq(0..matrix.strips()));
                for run in runs {
                    assert!(run.path == Path::Direct || plan.layout.arena.memory(run.place).tier() == Tier::Ram);
                    assert!(run.path != Path::Cpu || matrix.kind != BlockType::BF16 && limits.cpu_tokens > 0);
                    let list = if run.path == Path::Disk { &mut from_disk } else { &mut extents };
                    list.push((run.place, run.strips.len() * matrix.strip_bytes()));
                }
            }
            streamed.extend((!from_disk.is_empty()).then_some(from_disk));
        }
        for pair in streamed.windows(2) {
            assert_apart([&extents[..], &pair.concat()].concat());
        }
        for layer in experts.layers() {
            extents.extend(
                layer.experts.clone().flat_map(|expert| experts.copies(expert)).map(|slot| (slot, layer.bytes)),
            );
        }
        extents
    }

    /// Makes the slabs, fills every sequence, and checks that all extents lie apart, in slabs within the plan.
    fn fill(&self, plan: &Plan, budgets: Budgets) {
        let (layout, mut pool) = (&plan.layout, plan.layout.pool());
        let mut slabs = Slabs(layout.arena.slabs().map(|slab| (slab.id, (slab.memory, slab.bytes))).collect());
        let mut tables: Vec<PageTable> = (0..self.sequences).map(|_| PageTable::default()).collect();
        for table in &mut tables {
            pool.assign(table, Vec::new(), 0, plan.context.div_ceil(16)).unwrap();
            for start in (0..plan.context).step_by(plan.ubatch.max(16)) {
                pool.prepare(
                    &mut [KvWrite { table, positions: start..plan.context.min(start + plan.ubatch.max(16)) }],
                    &mut [],
                    &mut slabs,
                )
                .unwrap();
            }
        }
        let places = tables.iter().flat_map(PageTable::pages).filter_map(|&id| pool.page(id).place_in_any_memory());
        let pages: Vec<_> = places.map(|place| (place, self.graph.page_bytes)).collect();
        let Slabs(slabs) = slabs;
        assert!(
            slabs.values().all(|slab| Bytes::of(slab.1) <= budgets.max_allocation) && plan.bytes.disk <= budgets.disk
        );
        let loaded = loaded_experts(plan);
        let mut refilled = loaded.clone();
        refilled.reclaim_workspace();
        refilled.promote(0);
        refilled.finish_promotions();
        for (phase, experts) in [(layout.largest(), &loaded), (&layout.decode, &refilled)] {
            let extents = [self.extents(plan, phase, experts), pages.clone()].concat();
            assert!(
                extents
                    .iter()
                    .all(|(place, bytes)| place.offset % 16 == 0 && place.offset + bytes <= slabs[&place.slab].1)
            );
            assert_apart(extents);
        }
        let made =
            |tier| slabs.values().filter(|slab| slab.0.tier() == tier).map(|slab| Bytes::of(slab.1)).sum::<Bytes>();
        let shared = if budgets.vram_is_ram { made(Tier::Vram) } else { Bytes::ZERO };
        assert!(made(Tier::Vram) == plan.bytes.vram && made(Tier::Ram) + shared < plan.bytes.ram);
        assert!(plan.bytes.vram <= budgets.vram.unwrap_or_default() && plan.bytes.ram <= budgets.ram);
        let pinned = slabs.values().filter(|slab| slab.0 == MemoryId::Pinned).map(|slab| Bytes::of(slab.1));
        assert!(pinned.sum::<Bytes>() <= plan.pinned && plan.pinned <= budgets.pinned);
        assert_eq!(pool.counts().free, 0);
    }
}

#[test]
fn a_plan_holds_a_full_context_and_a_refusal_names_what_would() {
    let (mut random, mut outcomes) = (Random(1), [0; 8]);
    for _ in 0..400 {
        let (case, mut budgets) = Case::seeded(&mut random);
        let plan = loop {
            match case.plan(budgets) {
                Ok(plan) => break plan,
                Err(PlanError::Vram { needed, available, .. }) if needed > available => {
                    (budgets.vram, outcomes[0]) = (Some(needed), outcomes[0] + 1);
                }
                Err(PlanError::Ram { needed, available, .. }) if needed > available => {
                    assert!(case.plan(Budgets { ram: needed - Bytes(1), ..budgets }).is_err());
                    (budgets.ram, outcomes[1]) = (needed, outcomes[1] + 1);
                }
                Err(error) => panic!("{error}"),
            }
        };
        case.fill(&plan, budgets);
        assert!(case.context.is_none_or(|asked| asked == plan.context));
        assert!(case.ubatch.is_none_or(|asked| asked.min(plan.context * case.sequences) == plan.ubatch));
        outcomes[2] += usize::from(plan.context_source == ContextSource::Budgets);
        outcomes[3] += usize::from(plan.accounts.iter().any(|entry| entry.account == Account::Stream));
        outcomes[4] += usize::from(plan.layout.decode.placement.experts_on_disk);
        outcomes[6] += usize::from(plan.bytes.disk > Bytes::ZERO);
        outcomes[7] += usize::from(plan.layout.decode.limits.kv_offload.staging_pages > 0);
        outcomes[5] += usize::from(!plan.layout.refill.is_empty());
    }
    assert!(outcomes.iter().all(|&count| count > 0), "{outcomes:?}");
}

#[test]
fn ram_that_cannot_be_pinned_is_pageable_and_kernels_never_address_it() {
    let mut random = Random(3);
    let mut seen = BTreeMap::<&str, usize>::new();
    for _ in 0..300 {
        let (case, budgets) = Case::seeded(&mut random);
        let mut budgets = Budgets { vram: Some(Bytes::of(random.below(12 << 20))), ram: PLENTY, ..budgets };
        let Ok(roomy) = case.plan(budgets) else { continue };
        if random.below(2) == 0 {
            budgets.ram = roomy.minimum_bytes.ram + Bytes::of(random.below(8 << 20));
        }
        let unlimited = case.plan(budgets).unwrap();
        budgets.pinned = Bytes::of(random.below(unlimited.pinned.as_usize()) >> random.below(4));
        let plan = case.plan(budgets).unwrap_or_else(|error| {
            let PlanError::Pinned { needed, available } = error else { panic!("{error}") };
            assert!(needed > available);
            budgets.pinned = needed;
            case.plan(budgets).unwrap()
        });
        case.fill(&plan, budgets);
        assert!(budgets.ram < PLENTY || plan.on_disk == Bytes::ZERO);

        let layout = &plan.layout;
        let mut note = |name, happens: bool| *seen.entry(name).or_default() += usize::from(happens);
        for phase in layout.prefill.iter().chain([&layout.decode]) {
            let placement = layout.streamed(phase, &case.graph);
            for tokens in [1, phase.limits.tokens] {
                for run in placement.for_step(&case.graph, phase.limits, tokens).matrices.iter().flatten() {
                    let is_pageable = layout.arena.memory(run.place) == MemoryId::Pageable;
                    assert!(!is_pageable || run.path == Path::Cpu && tokens <= phase.limits.cpu_tokens);
                    note("rows by the CPU", is_pageable);
                    note("staged rows", run.is_staged());
                }
            }
        }
        let decode = &layout.decode.placement;
        if layout.pageable_expert_share() > 0.0 {
            assert!(decode.misses == Misses::Split || decode.routes_first(layout.decode.limits.tokens));
            note("experts by the CPU", decode.misses == Misses::Split);
            note("staged experts", decode.misses == Misses::InPlace);
        }
        note("pageable KV", layout.room.pageable > 0);
        note("pageable and on disk", plan.pageable > Bytes::ZERO && plan.on_disk > Bytes::ZERO);
    }
    assert!(seen.len() == 6 && seen.values().all(|&count| count > 0), "{seen:?}");
}

#[test]
fn the_minimum_runs_and_a_byte_less_does_not() {
    let mut random = Random(2);
    for _ in 0..200 {
        let (case, budgets) = Case::seeded(&mut random);
        let minimum =
            case.plan(Budgets { vram: budgets.vram.map(|_| PLENTY), ram: PLENTY, ..budgets }).unwrap().minimum_bytes;
        let least = Budgets { vram: budgets.vram.map(|_| minimum.vram), ram: minimum.ram, ..budgets };
        case.fill(&case.plan(least).unwrap(), least);
        assert!(matches!(case.plan(Budgets { ram: least.ram - Bytes(1), ..least }), Err(PlanError::Ram { .. })));
        if let Some(vram) = least.vram {
            assert!(matches!(case.plan(Budgets { vram: Some(vram - Bytes(1)), ..least }), Err(PlanError::Vram { .. })));
        }
    }
}

#[test]
fn the_least_ram_runs_with_any_more_vram() {
    let (mut random, mut unused) = (Random(7), 0);
    for _ in 0..200 {
        let (case, budgets) = Case::seeded(&mut random);
        let minimum = case.plan(Budgets { vram: Some(PLENTY), ram: PLENTY, ..budgets }).unwrap().minimum_bytes;
        let vram = minimum.vram + Bytes::of(random.below(40 << 20) >> random.below(12));
        let budgets = Budgets { vram: Some(vram), ram: minimum.ram + Bytes::of(random.below(2) << 20), ..budgets };
        let plan = case.plan(budgets).unwrap();
        case.fill(&plan, budgets);
        assert_eq!(plan.budgets.vram, vram);
        unused += usize::from(budgets.vram_is_ram && vram > budgets.ram && plan.bytes.vram > minimum.vram);
    }
    assert!(unused > 0);
}

#[test]
fn dense_matrices_come_before_experts_and_layers_share_alike() {
    let case = Case::new(vec![BlockType::Q8_0; 6], 1024, Some((16, 2)), 1000);
    let plan = case.plan(card(Bytes::mib(200))).unwrap();
    let experts = loaded_experts(&plan);
    let arena = &plan.layout.arena;
    assert!(
        plan.layout
            .largest()
            .placement
            .matrices
            .iter()
            .flatten()
            .all(|run| arena.memory(run.place).tier() == Tier::Vram)
    );
    let cached = |layer: &outcore_ops::ExpertLayer| {
        layer.experts.clone().filter(|&it| experts.expert_table().in_vram[it]).count()
    };
    let held: Vec<usize> = experts.layers().iter().map(cached).collect();
    assert!(held.iter().all(|&count| count.abs_diff(held[0]) <= 1 && (1..16).contains(&count)), "{held:?}");
    assert_eq!((plan.bytes.vram.0 >> 20, plan.context_source), (199, ContextSource::Model));

    let uses = ExpertUses { vram: 3e7, ram: 1e7, ..ExpertUses::default() };
    let estimate = plan.estimate(&case.graph, SERVER, 1, 0, Some(uses));
    assert_eq!((estimate.traffic.link, estimate.expert_hit_rate), (Bytes(10_000_000), Some(0.75)));
    let seconds = estimate.traffic.vram.0 as f64 / 3e12 + 1e7 / 46e9;
    assert!((estimate.limit_tok_s * seconds - 1.0).abs() < 1e-6 && estimate.bottleneck == Bottleneck::Link);
}

#[test]
fn the_cpu_takes_the_share_that_its_rates_earn() {
    let dense = |rates| {
        let case = Case { rates, ..Case::new(vec![BlockType::Q8_0; 8], 4096, None, 1000) };
        let estimate = case.plan(card(Bytes::mib(150))).unwrap().estimate(&case.graph, rates, 1, 0, None);
        estimate.traffic.cpu.0 as f64 / (estimate.traffic.cpu + estimate.traffic.link).0 as f64
    };
    assert!((0.5..0.65).contains(&dense(SERVER)), "{}", dense(SERVER));
    assert!((0.7..0.9).contains(&dense(DESKTOP)), "{}", dense(DESKTOP));
    assert_eq!(dense(Rates { together: Some([10e9, 32e9]), ..DESKTOP }), 1.0, "together they gain nothing");
    assert_eq!(dense(Rates { cpu: Some(5e9), together: Some([3e9, 2e9]), ..DESKTOP }), 0.0, "PCIe alone is best");
    assert_eq!(dense(Rates { handover_seconds: 0.1, ..SERVER }), 0.0);

    let misses = |rates| {
        let case = Case { rates, ..Case::new(vec![BlockType::Q8_0; 6], 1024, Some((16, 2)), 1000) };
        case.plan(card(Bytes::mib(200))).unwrap().layout.decode.placement.misses
    };
    assert_eq!([Rates { cpu: None, ..SERVER }, DESKTOP].map(misses), [Misses::Fetch, Misses::Split]);
}

#[test]
fn a_context_gives_way_before_weights_go_to_disk_but_stays_useful() {
    let case = Case::new(vec![BlockType::Q8_0; 6], 1024, Some((16, 2)), 1000);
    let within = |ram| case.plan(Budgets { vram: None, ram, ..card(PLENTY) }).unwrap();
    let roomy = within(PLENTY);
    let tight = within(roomy.bytes.ram - Bytes::mib(20));
    assert!(tight.on_disk == Bytes::ZERO && (6144..20_000).contains(&tight.context));
    let beside_card = |ram| case.plan(Budgets { ram, ..card(Bytes::mib(200)) }).unwrap();
    let tight = beside_card(beside_card(PLENTY).bytes.ram - Bytes::mib(20));
    assert!(!tight.layout.decode.placement.experts_on_disk && (6144..20_000).contains(&tight.context));
    let small = within(Bytes::mib(150));
    assert!(small.on_disk > Bytes::mib(150) && small.context >= 2048 && small.bytes.ram > Bytes::mib(145));
}

#[test]
fn the_chunk_shrinks_to_keep_weights_in_vram_or_to_fit_an_allocation() {
    let case = Case { context: Some(4096), ..Case::new(vec![BlockType::F16; 6], 1024, None, 1000) };
    let roomy = case.plan(card(PLENTY)).unwrap();
    assert_eq!(roomy.ubatch, 4096);
    let tight = case.plan(card(roomy.bytes.vram - Bytes(1))).unwrap();
    assert_eq!(
        (tight.ubatch, tight.estimate(&case.graph, Rates::default(), 1, 4096, None).traffic.link),
        (2048, Bytes::ZERO)
    );

    let within = |mib| Budgets { max_allocation: Bytes::mib(mib), ..card(PLENTY) };
    assert_eq!(case.plan(within(1)).unwrap().ubatch, 256);
    assert!(matches!(case.plan(within(0)), Err(PlanError::Piece { .. })));
    assert!(matches!(Case { ubatch: Some(512), ..case }.plan(within(1)), Err(PlanError::Step { .. })));
}

#[test]
fn a_context_takes_vram_only_once_it_is_expected_and_only_from_what_is_cheaper_outside() {
    let within = |experts, rates, context, expected| {
        let model = Case::new(vec![BlockType::Q8_0; 6], 2048, experts, 1000);
        let case = Case { rates, context: Some(context), expected, ..model };
        let plan = case.plan(card(Bytes::mib(80))).unwrap();
        (plan.layout.room.vram, plan.estimate(&case.graph, rates, 1, 4096, None).decode_tok_s)
    };
    for experts in [None, Some((16, 2))] {
        let [usual, large] = [6144, 1 << 18].map(|context| within(experts, SERVER, context, 0));
        // Its tables take 2 MiB of this small card, which is 6% more bytes outside.
        assert!(large.1 > 0.93 * usual.1 && large.0 < 600, "{large:?} against {usual:?}");
        assert!(within(experts, SERVER, 1 << 18, 16_000).0 > 900);
    }
    // Without the CPU, dense rows cost what pages do.
    let link_alone = Rates { cpu: None, together: None, ..SERVER };
    assert!(within(None, link_alone, 1 << 18, 16_000).0 < 400);
}
