//! Lists the kernels that a placement's steps can need, so that they are compiled before a user waits for one.
//!
//! A step's kernels follow from a few counts, which cross thresholds, and from the form of its attention. So it is enough
//! to list the dispatches of one made-up step on each side of every threshold, and of one for each form.

use std::collections::HashSet;

use outcore_ops::{Graph, Limits, Misses, Placement};

use crate::Features;
use crate::attention::{AttentionShape, ChunkShape, ItemKernels, Method, SMALL_STEP, SparseShape, StateTables};
use crate::compile::CompiledGraph;
use crate::compile::batch::BatchShape;
use crate::description::Hardware;
use crate::dispatch::{DispatchGroup, Kernel, Round, Step};

/// The counts of one made-up step.
#[derive(Clone, Copy)]
struct Counts {
    tokens: usize,
    outputs: usize,
    runs: usize,
}

/// A count in each range between the thresholds up to `most`. Beyond a small step, those are all powers of two, or at
/// least a factor of two apart.
fn samples(most: usize) -> impl Iterator<Item = usize> {
    let larger = std::iter::successors(Some(SMALL_STEP), |count| Some(2 * count));
    (1..SMALL_STEP).chain(larger).take_while(move |&count| count < most).chain([most])
}

/// Each kernel that layers of one kind can take: with KV whole and split, and with all that may surround it.
fn attention_forms(kernels: &ItemKernels, graph: &Graph, limits: Limits, is_sliding: bool) -> Vec<AttentionShape> {
    let layers = graph.attentions().filter(|layer| layer.ring.is_some() == is_sliding);
    let gqa_ratio = layers.map(|layer| layer.heads.queries / layer.heads.kv).fold(1, usize::max);
    let mut forms = Vec::new();
    for kernel in kernels.all(gqa_ratio) {
        let can_split = !matches!(kernel.method, Method::Tiles { .. });
        for split in [None, Some(1)].into_iter().filter(|split| split.is_none() || can_split) {
            let chunk = ChunkShape {
                segments: 0..1,
                items: 0..1,
                has_staged_pages: !is_sliding && limits.kv_offload.staging_pages > 0,
                from_host: false,
                cpu_rows: split.filter(|_| !is_sliding).map(|_| 0..limits.kv_offload.cpu_tokens.min(1)),
            };
            forms.push(AttentionShape {
                kernel,
                split,
                chunks: vec![chunk; if is_sliding { 1 } else { 2 }],
                sixteenths_over_pcie: 0,
            });
        }
    }
    forms
}

/// All that made-up steps have in common.
struct MadeUpSteps<'a> {
    graph: &'a Graph,
    limits: Limits,
    placement: &'a Placement,
    hardware: Hardware,
    features: Features,
    compiled: CompiledGraph,
    full_forms: Vec<AttentionShape>,
    sliding_forms: Vec<AttentionShape>,
}

impl<'a> MadeUpSteps<'a> {
    fn new(graph: &'a Graph, limits: Limits, placement: &'a Placement, hardware: Hardware, features: Features) -> Self {
        let [full_forms, sliding_forms] = [false, true].map(|sliding| {
            attention_forms(&ItemKernels::new(hardware, features, graph, sliding), graph, limits, sliding)
        });
        let compiled = CompiledGraph::new(graph, limits, features);
        Self { graph, limits, placement, hardware, features, compiled, full_forms, sliding_forms }
    }

    fn dispatch_groups(&self, counts: Counts, form: usize, misses: Misses, is_over_pcie: bool) -> Vec<DispatchGroup> {
        let Self { graph, limits, placement, hardware, features, .. } = *self;
        let Counts { tokens, outputs, runs } = counts;
        let cpu_takes_share = tokens <= limits.cpu_tokens;
        let shape = &BatchShape {
            tokens,
            outputs,
            full: self.full_forms[form % self.full_forms.len()].clone(),
            pages: 1,
            sliding: self.sliding_forms[form % self.sliding_forms.len()].clone(),
            sparse: SparseShape::forms(limits, tokens)[usize::from(is_over_pcie)].clone(),
            state: StateTables::of_runs(graph.state, runs, limits.drafts > 0),
            sliced: false,
        };
        let step = Step {
            graph,
            compiled: &self.compiled,
            placement: &placement.for_step(graph, limits, tokens),
            loads: &placement.loads,
            // Only a null address chooses another kernel.
            address: &|_| 1 << 32,
            is_over_pcie: &|_| is_over_pcie,
            works_in_ram: false,
            hardware,
            features,
            shape,
            limits,
            cpu_takes_share,
            pageable_layers: &[],
            round: Round { side: 0, draws: graph.embedding_table.is_some() },
            misses: if misses == Misses::Cpu && !cpu_takes_share { Misses::InPlace } else { misses },
        };
        let keeping = (limits.drafts > 0 && graph.state.is_recurrent()).then(|| step.keeping_groups());
        step.dispatch_groups().into_iter().chain(keeping.into_iter().flatten()).collect()
    }
}

pub(super) fn kernels(
    graph: &Graph,
    limits: Limits,
    placement: &Placement,
    hardware: Hardware,
    features: Features,
) -> HashSet<Kernel> {
    let steps = MadeUpSteps::new(graph, limits, placement, hardware, features);
    let mut kernels = HashSet::new();
    let mut add = |counts: Counts, form: usize, misses: Misses, is_over_pcie: bool| {
        let dispatch_groups = steps.dispatch_groups(counts, form, misses, is_over_pcie);
        kernels.extend(dispatch_groups.into_iter().flat_map(|group| group.dispatches).map(|it| it.kernel));
    };

    for tokens in samples(limits.tokens) {
        let of_a_prompt = Counts { tokens, outputs: 1, runs: 1 };
        let of_answers = Counts { tokens, outputs: tokens.min(limits.outputs), runs: tokens.min(limits.runs()) };
        add(of_a_prompt, 0, placement.misses, true);
        add(of_answers, 1, if placement.misses == Misses::Split { Misses::Fetch } else { placement.misses }, false);
        add(of_answers, 0, placement.misses, true);
    }
    for form in 0..steps.full_forms.len().max(steps.sliding_forms.len()) {
        add(Counts { tokens: 1, outputs: 1, runs: 1 }, form, placement.misses, false);
    }
    kernels
}

#[cfg(test)]
mod tests {
    use outcore_formats::BlockType::{BF16, Q4_K, Q8_0};
    use outcore_ops::probe::Probe;
    use outcore_ops::{KvOffload, Path, Place, RowRun, SlabOwner};

    use super::*;
    use crate::description::MatrixUnits;
    use crate::dispatch::Shader;
    use crate::workarounds::Workarounds;

    const LIMITS: Limits = Limits {
        tokens: 40,
        outputs: 16,
        drafts: 0,
        sequences: 1,
        context: 4096,
        cpu_tokens: 16,
        kv_offload: KvOffload::NONE,
    };

    fn card() -> Hardware {
        Hardware {
            shared_bytes: 49152,
            max_threads: 1024,
            software: false,
            has_pcie: true,
            has_many_registers: true,
            submission_work: 1 << 37,
            workarounds: Workarounds::default(),
            units: MatrixUnits::choose(&[[16; 3]], &[[16; 3]], &[[16, 16, 32]], 32),
        }
    }

    fn model(width: usize, experts: Option<(usize, usize)>) -> Graph {
        Probe { kinds: vec![Q8_0, Q4_K], width, experts, ..Probe::default() }.graph()
    }

    fn placement(graph: &Graph, misses: Misses) -> Placement {
        let place = Place { slab: SlabOwner::unique().slab(0), offset: 0 };
        let runs = graph.matrices.iter().map(|matrix| {
            Vec::from_iter((matrix.stack == 1).then(|| RowRun {
                strips: 0..matrix.strips(),
                place,
                path: Path::Direct,
            }))
        });
        Placement { misses, ..Placement::fixed(runs.collect(), vec![place; graph.vectors.len()], place, place) }
    }

    /// The step that verifies a draft.
    fn step(graph: &Graph, tokens: usize, misses: Misses, is_over_pcie: bool) -> Vec<DispatchGroup> {
        let counts = Counts { tokens, outputs: tokens.min(LIMITS.outputs), runs: 1 };
        let placement = placement(graph, misses);
        MadeUpSteps::new(graph, LIMITS, &placement, card(), Features::ALL).dispatch_groups(
            counts,
            0,
            misses,
            is_over_pcie,
        )
    }

    #[test]
    fn steps_of_every_size_find_their_kernels_listed() {
        for graph in [model(256, Some((32, 8))), model(512, Some((128, 8))), model(1024, None)] {
            for misses in [Misses::None, Misses::InPlace, Misses::Split] {
                let listed = kernels(&graph, LIMITS, &placement(&graph, misses), card(), Features::ALL);
                for (tokens, is_over_pcie) in (1..=LIMITS.tokens).flat_map(|tokens| [(tokens, false), (tokens, true)]) {
                    let mut dispatches =
                        step(&graph, tokens, misses, is_over_pcie).into_iter().flat_map(|group| group.dispatches);
                    let unlisted = dispatches.find(|it| !listed.contains(&it.kernel)).map(|it| it.kernel);
                    assert_eq!(unlisted, None, "{tokens} tokens with {misses:?}");
                }
            }
        }
    }

    #[test]
    fn a_few_tokens_through_small_matrices_take_the_dispatch_groups_of_one() {
        let graph = model(256, Some((128, 4)));
        let names = |tokens| Vec::from_iter(step(&graph, tokens, Misses::None, false).into_iter().map(|it| it.name));
        (2..=8).for_each(|tokens| assert_eq!(names(tokens), names(1)));
    }

    #[test]
    fn dense_rows_cross_pcie_once_in_a_step_of_up_to_16_tokens() {
        let graph = model(256, None);
        for tokens in 1..=16 {
            let dispatches = step(&graph, tokens, Misses::None, true).into_iter().flat_map(|group| group.dispatches);
            let of_weights = dispatches.filter(|it| it.kernel.shader != Shader::Copy);
            assert_eq!(of_weights.map(|it| it.work.pcie_bytes).sum::<u64>(), graph.weight_bytes() as u64, "{tokens}");
        }
    }

    #[test]
    fn slots_are_sorted_by_expert_where_misses_cannot_all_be_fetched() {
        let graph = model(256, Some((64, 8)));
        let is_sorted = |tokens, misses| step(&graph, tokens, misses, false).iter().any(|it| it.name == "group");
        assert!(is_sorted(2, Misses::InPlace) && is_sorted(8, Misses::Fetch));
        assert!(!is_sorted(1, Misses::InPlace) && !is_sorted(7, Misses::Fetch) && !is_sorted(8, Misses::None));
    }

    #[test]
    fn a_glu_runs_beside_the_sums_of_its_thin_matrices() {
        let graph = Probe { kinds: vec![BF16], width: 8192, hidden: Some(32), ..Probe::default() }.graph();
        assert!(step(&graph, 4, Misses::None, false).iter().any(|it| it.name == "sum groups & glu 32"));
    }
}
