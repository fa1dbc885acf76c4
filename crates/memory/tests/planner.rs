//! The planner's promises, on seeded models and budgets.

use outcore_formats::BlockType;
use outcore_memory::{
    Account, Bottleneck, Budgets, Bytes, ContextSource, Demand, PageTable, Plan, PlanError, Rates, plan,
};
use outcore_ops::probe::{Probe, Random};
use outcore_ops::{Error, Graph, Limits, MatrixPlace, Needs, PageClass, Pairing, Place, Tier};

const PLENTY: Bytes = Bytes::mib(1 << 20);

struct Case {
    graph: Graph,
    context: Option<usize>,
    ubatch: Option<usize>,
    sequences: usize,
}

fn needs(limits: Limits) -> Needs {
    Needs { scratch: 3000 * limits.tokens + 7 * limits.context, exchange: 900 * (limits.tokens + limits.outputs) }
}

fn card(vram: Bytes) -> Budgets {
    Budgets { vram: Some(vram), ram: PLENTY, vram_is_ram: false, max_allocation: PLENTY }
}

impl Case {
    fn new(kinds: Vec<BlockType>, width: usize, experts: Option<(usize, usize)>, vocabulary: usize) -> Self {
        let (query_heads, kv_heads, head_size, head_norms, pairing) = (8, 2, 64, true, Pairing::Halves);
        let probe = Probe {
            kinds,
            width,
            query_heads,
            kv_heads,
            head_size,
            head_norms,
            pairing,
            experts,
            vocabulary,
            packed: false,
        };
        Self { graph: Graph { context: 20_000, ..probe.graph() }, context: None, ubatch: None, sequences: 1 }
    }

    fn seeded(random: &mut Random) -> (Self, Budgets) {
        let kinds = (0..1 + random.below(5)).map(|_| BlockType::ALL[random.below(BlockType::ALL.len())]).collect();
        let experts = (random.below(2) == 0).then(|| (2 + random.below(9), 2));
        let case = Self {
            context: (random.below(2) == 0).then(|| 1 + random.below(3000)),
            ubatch: (random.below(3) == 0).then(|| 1 + random.below(300)),
            sequences: 1 + random.below(3),
            ..Self::new(kinds, 256 << random.below(2), experts, 1 + random.below(3000))
        };
        let budgets = Budgets {
            vram: (random.below(4) > 0).then(|| Bytes::of(random.below(40 << 20))),
            ram: Bytes::of(random.below(120 << 20)),
            vram_is_ram: random.below(3) == 0,
            max_allocation: Bytes::of((1 << 20) + random.below(9 << 20)),
        };
        (case, budgets)
    }

    fn plan(&self, budgets: Budgets) -> Result<Plan, PlanError> {
        let Self { ref graph, context, ubatch, sequences } = *self;
        let overhead = &[(Account::Process, Bytes(12_345))];
        let on_gpu = budgets.vram.is_some();
        plan(Demand { graph, needs: &needs, on_gpu, overhead, context, ubatch, sequences, outputs: sequences }, budgets)
    }

    /// Every extent of weights, with its length, by matrix.
    fn weights(&self, plan: &Plan) -> Vec<Vec<(Place, usize)>> {
        let places = self.graph.matrices.iter().zip(&plan.layout.placement.matrices);
        let extents = places.map(|(matrix, place)| match place {
            MatrixPlace::Rows(runs) => {
                assert!(runs.iter().flat_map(|run| run.strips.clone()).eq(0..matrix.strips()));
                runs.iter().map(|run| (run.place, run.strips.len() * matrix.strip_bytes())).collect()
            }
            MatrixPlace::Experts(places) => {
                assert_eq!(places.len(), matrix.stack);
                places.iter().map(|&place| (place, matrix.strips() * matrix.strip_bytes())).collect()
            }
        });
        extents.collect()
    }

    /// Makes the slabs, fills every sequence, and checks that all extents lie apart, in slabs within the plan.
    fn fill(&self, plan: &Plan, budgets: Budgets) {
        let (mut pool, placement, mut slabs) = (plan.layout.pool.clone(), &plan.layout.placement, Vec::new());
        let mut maker = |slab: outcore_ops::SlabId, tier, bytes| {
            assert!(slab.0 as usize == slabs.len() && Bytes::of(bytes) <= budgets.max_allocation);
            slabs.push((tier, bytes));
            Ok(())
        };
        pool.make_slabs(&mut maker).unwrap();
        let Needs { scratch, exchange } = needs(plan.layout.limits);
        let mut extents = vec![(placement.scratch, scratch), (placement.exchange, exchange)];
        extents.extend(self.weights(plan).concat());
        extents.extend(placement.vectors.iter().zip(&self.graph.vectors).map(|(&place, v)| (place, 4 * v.length)));
        for _ in 0..self.sequences {
            let mut table = PageTable::default();
            pool.extend(&mut table, plan.context, &mut maker).unwrap();
            let page_bytes = self.graph.page_bytes[PageClass::Full];
            extents.extend(table.pages()[PageClass::Full].iter().map(|&page| (page, page_bytes)));
        }
        extents.sort();
        assert!(extents.windows(2).all(|pair| pair[0].0.after(pair[0].1) <= pair[1].0));
        for (place, bytes) in extents {
            assert!(
                place.offset.is_multiple_of(Place::GRANULE) && place.offset + bytes <= slabs[place.slab.0 as usize].1
            );
        }
        let made = |tier| slabs.iter().filter(|slab| slab.0 == tier).map(|slab| Bytes::of(slab.1)).sum::<Bytes>();
        let shared = if budgets.vram_is_ram { made(Tier::Vram) } else { Bytes::ZERO };
        assert!(made(Tier::Vram) == plan.bytes.vram && made(Tier::Ram) + shared < plan.bytes.ram);
        assert!(plan.bytes.vram <= budgets.vram.unwrap_or_default() && plan.bytes.ram <= budgets.ram);
        assert_eq!(pool.arena().accounts(), plan.accounts);
    }
}

#[test]
fn a_plan_holds_a_full_context_and_a_refusal_names_what_would() {
    let (mut random, mut outcomes) = (Random(1), [0; 3]);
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
    }
    assert!(outcomes.iter().all(|&count| count > 0), "{outcomes:?}");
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
fn dense_matrices_come_before_experts_and_layers_share_alike() {
    let case = Case::new(vec![BlockType::Q8_0; 6], 1024, Some((16, 2)), 1000);
    let plan = case.plan(card(Bytes::mib(200))).unwrap();
    let mut held = Vec::new();
    for (matrix, extents) in case.graph.matrices.iter().zip(case.weights(&plan)) {
        let in_vram = extents.iter().filter(|extent| plan.layout.pool.arena().tier(extent.0) == Tier::Vram).count();
        if matrix.stack == 1 { assert_eq!(in_vram, extents.len()) } else { held.push(in_vram) }
    }
    assert!(held.iter().all(|&count| count.abs_diff(held[0]) <= 1 && (1..16).contains(&count)), "{held:?}");
    assert_eq!((plan.bytes.vram.0 >> 20, plan.context_source), (199, ContextSource::Model));

    let rates = Rates { vram: Some(1e12), link: Some(1e10), cpu: None, matrix_seconds: 0.0 };
    let estimate = plan.estimate(&case.graph, rates, 1, 0);
    let missed = held.iter().map(|count| 16 - count).sum::<usize>();
    assert_eq!(estimate.traffic.link, Bytes::of(missed * 1024 * 1088 / 8), "a token uses an eighth of the experts");
    assert!((estimate.expert_hit_rate.unwrap() - (1.0 - missed as f64 / (18.0 * 16.0))).abs() < 1e-9);
    let seconds = estimate.traffic.vram.0 as f64 / 1e12 + estimate.traffic.link.0 as f64 / 1e10;
    assert!((estimate.limit_tok_s * seconds - 1.0).abs() < 1e-6 && estimate.bottleneck == Bottleneck::Link);
}

#[test]
fn the_chunk_shrinks_to_keep_weights_in_vram_or_to_fit_an_allocation() {
    let case = Case { context: Some(4096), ..Case::new(vec![BlockType::F16; 6], 1024, None, 1000) };
    let roomy = case.plan(card(PLENTY)).unwrap();
    assert_eq!(roomy.ubatch, 4096);
    let tight = case.plan(card(roomy.bytes.vram - Bytes(1))).unwrap();
    assert_eq!(
        (tight.ubatch, tight.estimate(&case.graph, Rates::default(), 1, 4096).traffic.link),
        (2048, Bytes::ZERO)
    );

    let within = |mib| Budgets { max_allocation: Bytes::mib(mib), ..card(PLENTY) };
    assert_eq!(case.plan(within(1)).unwrap().ubatch, 256);
    assert!(matches!(case.plan(within(0)), Err(PlanError::Piece { .. })));
    assert!(matches!(Case { ubatch: Some(512), ..case }.plan(within(1)), Err(PlanError::Step { .. })));
}

#[test]
fn weights_that_are_refused_vram_go_to_ram_if_its_budget_has_room() {
    let case = Case::new(vec![BlockType::F16; 6], 1024, None, 1000);
    let budgets = Budgets { max_allocation: Bytes::mib(8), ..card(PLENTY) };
    let load = |budgets| {
        let mut pool = case.plan(budgets).unwrap().layout.pool;
        let mut refuse = |slab: outcore_ops::SlabId, tier, bytes| match tier {
            Tier::Vram if slab.0 > 3 => Err(Error::OutOfMemory { tier, bytes }),
            _ => Ok(()),
        };
        pool.make_slabs(&mut refuse).map(|()| pool)
    };
    let (plan, pool) = (case.plan(budgets).unwrap(), load(budgets).unwrap());
    let [planned, made] = [plan.layout.pool.arena().usage(), pool.arena().usage()];
    assert!(pool.arena().demoted() && made.vram < planned.vram && made.vram + made.ram == planned.vram + planned.ram);
    assert!(matches!(
        load(Budgets { ram: plan.bytes.ram, ..budgets }),
        Err(Error::OutOfMemory { tier: Tier::Vram, .. })
    ));
}
