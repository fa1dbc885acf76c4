//! Lists the kernels that a placement's steps can need, so that they are compiled before a user waits for one.
//!
//! A step's kernels follow from a few counts, which cross thresholds, and from the form of its attention. So it is enough
//! to list the dispatches of one made-up step on each side of every threshold, and of one for each form.

use std::collections::HashSet;

use outcore_ops::{Graph, Limits, Misses, Placement};

use crate::Features;
use crate::attention::{AttentionShape, ChunkShape, ItemKernels, Method, SparseShape, StateTables};
use crate::compile::CompiledGraph;
use crate::compile::batch::BatchShape;
use crate::description::Hardware;
use crate::dispatch::{Kernel, Step};

/// The counts of one made-up step.
#[derive(Clone, Copy)]
struct Counts {
    tokens: usize,
    outputs: usize,
    runs: usize,
}

/// A count in each range between the thresholds up to `most`. Those are all powers of two, or at least a factor of two
/// apart.
fn samples(most: usize) -> impl Iterator<Item = usize> {
    (0..usize::BITS).map(|bits| 1 << bits).take_while(move |&count| count < most).chain([most])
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

pub(super) fn kernels(
    graph: &Graph,
    limits: Limits,
    placement: &Placement,
    hardware: Hardware,
    features: Features,
) -> HashSet<Kernel> {
    let compiled = &CompiledGraph::new(graph, limits, features);
    let [full_forms, sliding_forms] = [false, true]
        .map(|sliding| attention_forms(&ItemKernels::new(hardware, features, graph, sliding), graph, limits, sliding));
    let mut kernels = HashSet::new();
    let mut add = |Counts { tokens, outputs, runs }: Counts, form: usize, misses: Misses, is_over_pcie: bool| {
        let cpu_takes_share = tokens <= limits.cpu_tokens;
        let shape = &BatchShape {
            tokens,
            outputs,
            full: full_forms[form % full_forms.len()].clone(),
            pages: 1,
            sliding: sliding_forms[form % sliding_forms.len()].clone(),
            sparse: SparseShape::forms(limits, tokens)[usize::from(is_over_pcie)].clone(),
            state: StateTables::of_runs(graph.state, runs, limits.drafts > 0),
            sliced: false,
        };
        let step = Step {
            graph,
            compiled,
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
            misses: if misses == Misses::Cpu && !cpu_takes_share { Misses::InPlace } else { misses },
        };
        let keeping = (limits.drafts > 0 && graph.state.is_recurrent()).then(|| step.keeping_groups());
        let groups = step.dispatch_groups().into_iter().chain(keeping.into_iter().flatten());
        kernels.extend(groups.flat_map(|group| group.dispatches).map(|it| it.kernel));
    };

    for tokens in samples(limits.tokens) {
        let of_a_prompt = Counts { tokens, outputs: 1, runs: 1 };
        let of_answers = Counts { tokens, outputs: tokens.min(limits.outputs), runs: tokens.min(limits.runs()) };
        add(of_a_prompt, 0, placement.misses, true);
        add(of_answers, 1, if placement.misses == Misses::Split { Misses::Fetch } else { placement.misses }, false);
    }
    for form in 0..full_forms.len().max(sliding_forms.len()) {
        add(Counts { tokens: 1, outputs: 1, runs: 1 }, form, placement.misses, false);
    }
    kernels
}
