//! The sizes of a graph's weights and pages, which are the same for any context and chunk size.

use outcore_ops::{ExpertLayer, Graph};

use crate::arena::granules;
use crate::rows::Pieces;

/// The experts of one size.
#[derive(Clone, Copy, Default)]
pub(crate) struct ExpertClass {
    /// The bytes of one expert.
    pub bytes: usize,
    pub members: usize,
    pub most_in_a_layer: usize,
}

pub(crate) struct Footprint<'a> {
    /// The products of dense matrices.
    pub products: Vec<Pieces<'a>>,
    /// See [`Graph::tables`]. They are in RAM that kernels can address, and count in none of these sums.
    pub tables: Pieces<'a>,
    pub expert_layers: Vec<ExpertLayer>,
    pub classes: Vec<ExpertClass>,
    /// The bytes of each vector.
    pub vectors: Vec<usize>,
    pub dense_bytes: usize,
    pub expert_bytes: usize,
    /// The bytes of the host's copies of all routers.
    pub router_copy_bytes: usize,
    pub page_bytes: usize,
}

impl<'a> Footprint<'a> {
    pub fn of(graph: &'a Graph) -> Self {
        let products = Pieces::all(graph);
        let expert_layers = graph.expert_layers();
        let class_count = expert_layers.iter().map(|layer| layer.class + 1).max().unwrap_or(0);
        let mut classes = vec![ExpertClass::default(); class_count];
        for layer in &expert_layers {
            let class = &mut classes[layer.class];
            class.bytes = layer.bytes;
            class.members += layer.experts.len();
            class.most_in_a_layer = class.most_in_a_layer.max(layer.experts.len());
        }
        let routers = expert_layers.iter().filter_map(|layer| graph.router(layer.routing));
        Self {
            dense_bytes: products.iter().map(Pieces::total).sum(),
            expert_bytes: classes.iter().map(|class| class.members * class.bytes).sum(),
            router_copy_bytes: routers.map(|router| router.copy_bytes(graph)).sum(),
            vectors: graph.vectors.iter().map(|vector| granules(vector.length * size_of::<f32>())).collect(),
            page_bytes: granules(graph.page_bytes),
            products,
            tables: Pieces::of(graph, graph.tables(), false),
            expert_layers,
            classes,
        }
    }

    /// The bytes of all matrices, dense and of experts.
    pub fn matrix_bytes(&self) -> usize {
        self.dense_bytes + self.expert_bytes
    }

    /// The longest extent of weights or KV that cannot be cut.
    pub fn longest_piece(&self) -> usize {
        let pieces = self.products.iter().chain([&self.tables]).map(Pieces::longest);
        let pieces = pieces.chain(self.classes.iter().map(|class| class.bytes));
        pieces.chain(self.vectors.iter().copied()).fold(self.page_bytes, usize::max)
    }

    /// How many experts each class has.
    pub fn expert_counts(&self) -> Vec<usize> {
        self.classes.iter().map(|class| class.members).collect()
    }

    /// The bytes of so many experts of each class.
    pub fn bytes_of_experts(&self, counts: &[usize]) -> usize {
        self.classes.iter().zip(counts).map(|(class, count)| count * class.bytes).sum()
    }

    /// How many of so many experts of each class fit in `room`, when each class gets the same share.
    pub fn experts_fitting(&self, counts: &[usize], room: usize) -> Vec<usize> {
        let all = self.bytes_of_experts(counts).max(1);
        counts.iter().map(|&count| (count as u128 * room.min(all) as u128 / all as u128) as usize).collect()
    }
}
