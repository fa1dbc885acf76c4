//! Feed-forward networks: dense, or as experts, which may have a shared one beside them. Their inputs have been
//! normalized.

use outcore_ops::{Activation, Graph, RoutingRule, Scoring, Value, Vector};

use super::routing::Routing;
use super::{Linear, matmul_all};
use crate::Error;
use crate::source::{ANY, Source};

/// A family's feed-forward part. Each layer's settings and tensors say whether it is dense or has experts, how those
/// are routed, whether a shared expert is beside them, and whether that is behind a sigmoid gate.
#[derive(Clone, Copy)]
pub(crate) struct FeedForward {
    /// With [`Activation::Relu`] the networks have no gate, and square their ReLU.
    pub activation: Activation,
    /// How experts are routed where the file does not say.
    pub routing: RoutingRule,
    /// The layer's experts for each token, where a table chooses them. See [`outcore_ops::RoutingInputs::given`].
    pub given: Option<Value>,
}

impl FeedForward {
    pub const SWIGLU: Self = Self { activation: Activation::Silu, routing: RoutingRule::SOFTMAX, given: None };

    /// SwiGLU as DeepSeek and its followers have it: weights are normalized only if the file says so.
    pub const fn scored_by(scoring: Scoring) -> Self {
        Self { routing: RoutingRule { scoring, normalized: false, ..RoutingRule::SOFTMAX }, ..Self::SWIGLU }
    }

    /// The part's result alone.
    pub fn apply(self, graph: &mut Graph, layer: &Source<'_>, x: Value) -> Result<Value, Error> {
        self.sum(graph, layer, x, None)
    }

    /// `residual` plus the part's result.
    pub fn add_to(self, graph: &mut Graph, layer: &Source<'_>, x: Value, residual: Value) -> Result<Value, Error> {
        self.sum(graph, layer, x, Some(residual))
    }

    fn sum(self, graph: &mut Graph, layer: &Source<'_>, x: Value, residual: Option<Value>) -> Result<Value, Error> {
        let routed_limit = layer.optional_factor("swiglu_clamp_exp")?;
        let dense_limit = layer.optional_factor("swiglu_clamp_shexp")?;
        let has_own_limit = layer.file.settings().get(&layer.key("swiglu_clamp_shexp")).is_some();
        let limited = |limit: Option<f32>| match (self.activation, limit) {
            (Activation::Silu, Some(limit)) => Activation::LimitedSilu(limit),
            (activation, _) => activation,
        };
        let dense_activation = limited(if has_own_limit { dense_limit } else { routed_limit });
        let leading = layer.optional_count("leading_dense_block_count", 0..=usize::MAX)?.unwrap_or(0);
        if layer.layer.is_some_and(|index| index < leading) || !layer.has("ffn_gate_inp") {
            let result = Network::dense(layer, dense_activation)?.apply(graph, x, None);
            return Ok(plus(graph, residual, result));
        }
        let experts = Experts::load(layer, Self { activation: limited(routed_limit), ..self })?;
        let shared = SharedExpert::load(layer, dense_activation)?;
        Ok(experts.beside(graph, shared, x, residual))
    }
}

fn plus(graph: &mut Graph, base: Option<Value>, term: Value) -> Value {
    base.map_or(term, |base| graph.add(base, term))
}

/// `down(activation(gate(x)) * up(x))`, or without a gate `down(relu(up(x))²)`.
pub(crate) struct Network {
    /// The gate, if there is one, and up.
    inputs: Vec<Linear>,
    down: Linear,
    activation: Activation,
}

/// The sizes of a [`Network`].
struct Sizes {
    width: usize,
    hidden: usize,
    stack: usize,
}

impl Network {
    pub fn dense(layer: &Source<'_>, activation: Activation) -> Result<Self, Error> {
        // llama.cpp's converter gives Nemotron's dense layers no width.
        let hidden = match layer.count("feed_forward_length", 0..=*ANY.end())? {
            0 => layer.tensor("ffn_down")?.columns,
            hidden => hidden,
        };
        Self::load(layer, "", Sizes { width: layer.width()?, hidden, stack: 1 }, activation)
    }

    fn load(layer: &Source<'_>, suffix: &str, sizes: Sizes, activation: Activation) -> Result<Self, Error> {
        let Sizes { width, hidden, stack } = sizes;
        let [both, gate, up, down] = ["gate_up", "gate", "up", "down"].map(|name| format!("ffn_{name}{suffix}"));
        let inputs = match activation {
            Activation::Relu => vec![Linear::stack(layer, &up, width, hidden, stack)?],
            _ => Linear::split(layer, &both, [(&gate, hidden), (&up, hidden)], [width, stack])?.into(),
        };
        Ok(Self { inputs, down: Linear::stack(layer, &down, hidden, width, stack)?, activation })
    }

    pub fn apply(mut self, graph: &mut Graph, x: Value, routing: Option<Value>) -> Value {
        let projected = matmul_all(graph, std::mem::take(&mut self.inputs), x, routing);
        self.finish(graph, &projected, routing)
    }

    /// Goes on from the results of `inputs`.
    fn finish(self, graph: &mut Graph, projected: &[Value], routing: Option<Value>) -> Value {
        let hidden = graph.glu(projected[0], projected[projected.len() - 1], self.activation);
        matmul_all(graph, vec![self.down], hidden, routing)[0]
    }
}

fn expert_hidden(layer: &Source<'_>) -> Result<usize, Error> {
    let own = layer.optional_count("expert_feed_forward_length", ANY)?;
    own.map_or_else(|| layer.count("feed_forward_length", ANY), Ok)
}

/// A network that every token goes through, beside its routed experts.
struct SharedExpert {
    network: Network,
    /// Gives one number, whose sigmoid multiplies the network's result.
    gate: Option<Linear>,
}

impl SharedExpert {
    /// Several shared experts are stored as one that is so many times as wide.
    fn load(layer: &Source<'_>, activation: Activation) -> Result<Option<Self>, Error> {
        let count = layer.optional_count("expert_shared_count", 0..=Graph::MAX_EXPERTS)?.unwrap_or(0);
        let own_hidden = layer.optional_count("expert_shared_feed_forward_length", 0..=*ANY.end())?;
        let hidden = match own_hidden.filter(|&hidden| hidden > 0) {
            None if count == 0 => return Ok(None),
            Some(_) if count == 0 && !layer.has("ffn_down_shexp") => return Ok(None),
            Some(hidden) => hidden,
            None => count * expert_hidden(layer)?,
        };
        let width = layer.width()?;
        let network = Network::load(layer, "_shexp", Sizes { width, hidden, stack: 1 }, activation)?;
        let gate = layer.has("ffn_gate_inp_shexp").then(|| Linear::load(layer, "ffn_gate_inp_shexp", width, 1));
        Ok(Some(Self { network, gate: gate.transpose()? }))
    }
}

/// Each token goes through a few experts, whose results are summed by their weights.
pub(crate) struct Experts {
    router: Linear,
    routing: Routing,
    network: Network,
    scales: Option<Vector>,
    /// The matrices into and out of the experts' own width, where that is not the model's.
    latent: Option<[Linear; 2]>,
}

impl Experts {
    pub fn load(layer: &Source<'_>, form: FeedForward) -> Result<Self, Error> {
        let width = layer.width()?;
        let stack = layer.count("expert_count", 1..=Graph::MAX_EXPERTS)?;
        let routing = Routing::load(layer, stack, form.routing, form.given)?;
        let latent_width = layer.optional_count("moe_latent_size", 0..=*ANY.end())?.filter(|&width| width > 0);
        let latent = latent_width.map(|latent| {
            let down = Linear::load(layer, "ffn_latent_down", width, latent)?;
            Ok::<_, Error>([down, Linear::load(layer, "ffn_latent_up", latent, width)?])
        });
        let sizes = Sizes { width: latent_width.unwrap_or(width), hidden: expert_hidden(layer)?, stack };
        Ok(Self {
            routing,
            network: Network::load(layer, "_exps", sizes, form.activation)?,
            scales: layer.optional_vector("ffn_down_exps.scale", stack)?,
            router: Linear { matrix: layer.matrix("ffn_gate_inp", width, stack)?, bias: None },
            latent: latent.transpose()?,
        })
    }

    /// The router reads `scored`, and the experts `x`.
    pub fn apply(self, graph: &mut Graph, scored: Value, x: Value) -> Value {
        let Self { router, routing, network, scales, latent } = self;
        let logits = router.apply(graph, scored);
        let (down, up) = latent.map(|[down, up]| (down, up)).unzip();
        let x = down.map_or(x, |down| down.apply(graph, x));
        let routing = routing.apply(graph, logits);
        routed_sum(graph, network, scales, up, x, routing)
    }

    /// The sum of `residual`, the shared expert's result and the routed ones'. Each step of the shared expert comes next
    /// to a step of the others, so that they run side by side.
    fn beside(self, graph: &mut Graph, shared: Option<SharedExpert>, x: Value, residual: Option<Value>) -> Value {
        let Some(SharedExpert { network: mut shared, gate }) = shared else {
            let routed = self.apply(graph, x, x);
            return plus(graph, residual, routed);
        };
        let Self { router, routing, network, scales, latent } = self;
        let (down, up) = latent.map(|[down, up]| (down, up)).unzip();
        let first_shared = 1 + usize::from(gate.is_some());
        let of_shared = first_shared..first_shared + shared.inputs.len();
        let matrices = [router].into_iter().chain(gate).chain(shared.inputs.drain(..)).chain(down).collect();
        let projected = matmul_all(graph, matrices, x, None);
        let latent = projected.get(of_shared.end).copied();

        let mut shared = shared.finish(graph, &projected[of_shared], None);
        let routing = routing.apply(graph, projected[0]);
        if let [gate] = projected[1..first_shared] {
            shared = graph.glu(gate, shared, Activation::Sigmoid);
        }
        let base = plus(graph, residual, shared);
        let routed = routed_sum(graph, network, scales, up, latent.unwrap_or(x), routing);
        graph.add(base, routed)
    }
}

/// Sends `x` through its experts, and their sum through `latent_up`.
fn routed_sum(
    graph: &mut Graph,
    experts: Network,
    scales: Option<Vector>,
    latent_up: Option<Linear>,
    x: Value,
    routing: Value,
) -> Value {
    let scales = scales.map(|scales| graph.vector(scales));
    let slots = experts.apply(graph, x, Some(routing));
    let sum = graph.moe_combine(slots, routing, scales);
    latent_up.map_or(sum, |up| up.apply(graph, sum))
}
