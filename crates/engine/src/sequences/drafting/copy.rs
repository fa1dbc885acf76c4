//! Drafts with a small copy of the model, which reads the model's own history. Checking overwrites what it adds.

use outcore_memory::Slab;

use super::{Chain, Drafter};
use crate::Error;
use crate::executor::{Executor, Feed};

pub(super) struct Copy(pub Executor);

impl Drafter for Copy {
    fn extend(&mut self, chains: &mut [&mut Chain], host: &mut Executor) -> Result<(), Error> {
        self.0.change_layout()?;
        let (model, mut room, mut steps) = (host.setup.model.clone(), self.0.setup.plan.ubatch, Vec::new());
        for chain in chains {
            let (start, ids) = chain.unseen(chain.sequence.computed, model.graph.state.heads > 0);
            if ids.len() <= room && start + ids.len() <= self.0.setup.plan.context {
                room -= ids.len();
                steps.push((chain, start, ids));
            } else {
                chain.close();
            }
        }
        if steps.is_empty() {
            return Ok(());
        }
        let feeds = steps.iter_mut().map(|(chain, start, ids)| {
            let adapter = chain.sequence.origin.adapter;
            Feed { tentative: ids.len(), ..Feed::new(ids, *start, 1, &mut chain.sequence.pages, adapter) }
        });
        let mut feeds: Vec<Feed> = feeds.collect();
        host.prepare_pages(&mut feeds)?;
        if feeds
            .iter()
            .flat_map(|feed| feed.pages.history.pages())
            .any(|&page| host.context.pool.page(page).place().is_none())
        {
            // Reading spilled history for each guess would cost more than it saves.
            steps.into_iter().for_each(|(chain, ..)| chain.close());
            return Ok(());
        }
        let tokenizer = model.tokenizer()?;
        self.0.setup.processor.borrow_slabs(Some(&host.setup.processor), Slab::is_for_pages);
        let drawn = self.0.compute(&feeds, Some(&mut host.context)).map(|logits| {
            let rows = steps.into_iter().zip(logits.chunks(model.vocabulary()));
            rows.for_each(|((chain, ..), logits)| chain.draw(logits, |id| tokenizer.is_end(id)));
        });
        self.0.setup.processor.borrow_slabs(None, Slab::is_for_pages);
        drawn
    }

    fn guest(&mut self) -> Option<&mut Executor> {
        Some(&mut self.0)
    }
}
