//! What surrounds the layer of a multi-token block.

use outcore_ops::{Embedding, Graph, Norm, Value};

use super::{EMBEDDING, Linear, RmsNorm, embedding, output_name};
use crate::Error;
use crate::source::{ANY, Source};

/// A small model that drafts the token after a given one, from the target model's hidden state before that.
pub struct MultiToken {
    /// The graph's input is the token's embedding and then the target's hidden state. Its own hidden state stands in
    /// for the next one.
    pub graph: Graph,
    /// What the host applies to the two halves of the input.
    pub norms: [Norm; 2],
}

impl MultiToken {
    /// Where the block has no embeddings, last norm or output matrix of its own, it uses the model's.
    pub(crate) fn around(
        block: &Source<'_>,
        layer: impl FnOnce(&mut Graph, Value) -> Result<Value, Error>,
    ) -> Result<Self, Error> {
        let model = &block.whole();
        let width = block.width()?;
        let own_or = |own: &'static str, shared| if block.has(own) { (block, own) } else { (model, shared) };
        let (source, name) = own_or("nextn.embed_tokens.weight", EMBEDDING);
        let table @ Embedding { vocabulary, .. } = embedding(model, EMBEDDING, width, 1.0)?;
        let table = Embedding { name: source.shaped(name, [width, vocabulary, 1])?.name.clone(), ..table };
        let mut graph = Graph::new(table, None, model.count("context_length", ANY)?);
        graph.values[Graph::INPUT.0].width += width;
        let mut norm = |name| Ok::<_, Error>(RmsNorm::load(block, name, width)?.register(&mut graph));
        let norms = [norm("nextn.enorm.weight")?, norm("nextn.hnorm.weight")?];

        let x = Linear::load(block, "nextn.eh_proj.weight", 2 * width, width)?.apply(&mut graph, Graph::INPUT);
        let x = layer(&mut graph, x)?;
        let wanted = graph.select_rows(x);
        let (source, name) = own_or("nextn.shared_head_norm.weight", "output_norm");
        let x = RmsNorm::load(source, name, width)?.apply(&mut graph, wanted);
        let (source, name) = own_or("nextn.shared_head_head.weight", output_name(model));
        Linear::load(source, name, width, vocabulary)?.apply(&mut graph, x);
        let (hidden, _) = graph.hidden().expect("the block ends with a norm");
        Ok(Self { graph: graph.exporting(vec![hidden]), norms })
    }
}
