//! The operations on residual streams that are no row ops.

use outcore_ops::{Value, Weighing};

use super::{Arguments, DispatchGroup, Setting, Shader, Step};
use crate::compile::Form;

/// The lanes of `scalar::streams::match_stream`.
const MATCH_THREADS: usize = 64;

impl Step<'_> {
    pub(super) fn weigh_streams(&self, weighing: Weighing, streams: usize, result: Value) -> DispatchGroup {
        let Weighing { logits, scales, biases, iterations, epsilon } = weighing;
        let tokens = (32 / (streams * streams)).max(1);
        let settings =
            [(Setting::Width, self.graph.shape(result).width), (Setting::Streams, streams), (Setting::Tokens, tokens)];
        let [logits, weights] = [logits, result].map(|value| self.buffer(value, Form::Floats));
        let addresses = [logits, self.vector(Some(scales)), self.vector(Some(biases)), weights];
        let arguments = Arguments::new(&[self.count(result), iterations], &[epsilon], &addresses);
        let workgroups = [1, self.count(result).div_ceil(tokens), 1];
        DispatchGroup::one(
            "weigh streams",
            self.kernel(Shader::WeighStreams, tokens * streams * streams).with(settings),
            workgroups,
            arguments,
        )
    }

    pub(super) fn match_streams(&self, streams: usize, result: Value) -> DispatchGroup {
        let settings = [(Setting::Width, self.graph.shape(result).width / streams), (Setting::Streams, streams)];
        let values = self.graph.ops[result.0].inputs().into_iter().chain([result]);
        let arguments =
            Arguments::new(&[], &[], &values.map(|value| self.buffer(value, Form::Floats)).collect::<Vec<_>>());
        let workgroups = [streams, self.count(result), 1];
        DispatchGroup::one(
            "match streams",
            self.kernel(Shader::MatchStreams, MATCH_THREADS).with(settings),
            workgroups,
            arguments,
        )
    }
}
