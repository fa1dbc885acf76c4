//! Drafts with a model that has a history of its own: a smaller one, or a multi-token block.
//!
//! Each sequence has a *follower* in the guest's pool, with the same tokens. Followers share and cache their pages as
//! sequences do.

use std::collections::BTreeMap;

use outcore_ops::layout::PAGE;
use outcore_ops::{Norm, scalar};

use super::{Chain, Drafter, Lesson};
use crate::context::Identity;
use crate::draft::{MOST_BEHIND, Role};
use crate::executor::{Executor, Feed};
use crate::sequences::SequenceId;
use crate::sequences::sequence::{Origin, Sequence};
use crate::{Error, Model, Notice};

/// A follower reserves room for so many positions at a time.
const STRIDE: usize = 256;

pub(super) struct Followers {
    guest: Executor,
    origin: Origin,
    /// The model that it drafts for.
    host: Model,
    block: Option<BlockNorms>,
    each: BTreeMap<SequenceId, Follower>,
    lacked_room: bool,
}

struct Follower {
    sequence: Sequence,
    /// The host's hidden states, from the position `first` on, as far as a multi-token block has yet to take them.
    hidden: Vec<f32>,
    first: usize,
    /// The block's own after its last step.
    last: Vec<f32>,
}

struct HostNorm(Norm, Vec<f32>);

impl HostNorm {
    fn new(model: &Model, norm: Norm) -> Result<Self, Error> {
        Ok(Self(norm, model.vector(norm.weight)?))
    }

    fn apply(&self, row: &mut [f32]) {
        scalar::norm(row, &self.1, self.0);
    }
}

/// What a multi-token block's input goes through.
struct BlockNorms {
    halves: [HostNorm; 2],
    /// The last norms of the host and of the block.
    after_host: HostNorm,
    after_block: HostNorm,
}

impl BlockNorms {
    /// The input for `ids` from the position `start` on. A hidden state that is not known counts as zeros.
    fn inputs(&self, model: &Model, follower: &Follower, start: usize, ids: &[u32]) -> Result<Vec<f32>, Error> {
        let width = model.graph.embedding.width;
        let mut rows = vec![0.0; ids.len() * 2 * width];
        for ((position, &id), row) in (start..).zip(ids).zip(rows.chunks_mut(2 * width)) {
            model.input(id, None, row)?;
            let (embedding, hidden) = row.split_at_mut(width);
            let known = position.checked_sub(follower.first + 1).and_then(|at| follower.hidden.chunks(width).nth(at));
            let before = match position < follower.sequence.ids.len() {
                true => known.map(|known| (known, &self.after_host)),
                false => Some((&follower.last[..], &self.after_block)),
            };
            if let Some((state, norm)) = before {
                hidden.copy_from_slice(state);
                norm.apply(hidden);
            }
            self.halves.iter().zip([embedding, hidden]).for_each(|(norm, half)| norm.apply(half));
        }
        Ok(rows)
    }
}

impl Followers {
    pub fn new(role: Role, mut guest: Executor, host: &Model) -> Result<Self, Error> {
        let identity = Identity::of(&guest.setup)?;
        guest.open_store(&identity, Some(host));
        let model = &guest.setup.model;
        let last = |model: &Model| HostNorm::new(model, model.graph.hidden().expect("a model ends with a norm").1);
        let block = match role {
            Role::Mtp([embedding, hidden]) => Some(BlockNorms {
                halves: [HostNorm::new(model, embedding)?, HostNorm::new(model, hidden)?],
                after_host: last(host)?,
                after_block: last(model)?,
            }),
            Role::Model | Role::Copy => None,
        };
        let origin = Origin { unsalted: identity.root, salt: None, adapter: None, state: model.graph.state };
        Ok(Self { guest, origin, host: host.clone(), block, each: BTreeMap::new(), lacked_room: false })
    }

    /// Gives a sequence's follower its tokens, of which the last is not computed, and room for `more` after them.
    /// Returns false, and leaves it none, if the guest cannot take them.
    fn join(&mut self, id: SequenceId, target: &Sequence, more: usize) -> Result<bool, Error> {
        let ids = &target.ids;
        let origin = Origin { salt: target.origin.salt, ..self.origin };
        let Executor { setup, context, .. } = &mut self.guest;
        let longest = setup.plan.context;
        let fresh = || Follower { sequence: Sequence::new(origin), hidden: vec![], first: 0, last: vec![] };
        let Follower { sequence: own, hidden, .. } = self.each.entry(id).or_insert_with(fresh);
        let goes_on = own.computed < ids.len() && !own.ids.is_empty() && ids.starts_with(&own.ids);
        let (news, end) = (&ids[if goes_on { own.ids.len() } else { 0 }..], ids.len() + more);
        let limits = [end, end.next_multiple_of(STRIDE).min(longest), longest];
        let mut fits = end <= longest && setup.model.check_ids(news).is_ok();
        if fits && goes_on {
            own.ids.extend(news);
            own.add_keys();
            fits = end <= own.pages.history.room() * PAGE && own.pages.state.room() >= self.origin.state.pages(end)
                || own.reserve([limits[1], longest], &mut context.pool).is_ok();
        } else if fits {
            let start = own.continued(ids.to_vec(), ids.len() - 1, &context.pool);
            fits = start.admit_into(&mut own.pages, limits, &mut context.pool).map(|(next, _)| *own = next).is_ok();
            hidden.clear();
        }
        if !fits {
            self.release(id);
            if !std::mem::replace(&mut self.lacked_room, true) {
                self.guest.setup.notices.push(Notice::DrafterFull { context: longest });
            }
        } else if news.len() > MOST_BEHIND {
            own.plan_checkpoints(self.host.tokenizer()?);
        }
        Ok(fits)
    }
}

impl Drafter for Followers {
    fn extend(&mut self, chains: &mut [&mut Chain], _: &mut Executor) -> Result<(), Error> {
        self.guest.change_layout()?;
        let (model, mut room, mut steps) =
            (self.guest.setup.model.clone(), self.guest.setup.plan.ubatch, BTreeMap::new());
        for chain in chains {
            let (ids, is_first) = (&chain.sequence.ids, chain.guesses.is_empty());
            if is_first {
                chain.most = chain.most.min(self.origin.state.most_undone() - 1);
            }
            let step = (!is_first || self.join(chain.id, chain.sequence, chain.most - 1)?).then(|| {
                let follower = &self.each[&chain.id];
                let hidden_end = follower.first + follower.hidden.len() / model.graph.embedding.width;
                let computed = follower.sequence.computed;
                let is_ready = ids.len() - computed <= room && (self.block.is_none() || hidden_end + 1 >= ids.len());
                is_ready.then(|| (follower, chain.unseen(computed, self.origin.state.heads > 0)))
            });
            match step.flatten().filter(|(_, (_, ids))| ids.len() <= room) {
                Some((follower, (start, ids))) => {
                    let inputs = self.block.as_ref().map(|block| block.inputs(&model, follower, start, &ids));
                    room -= ids.len();
                    steps.insert(chain.id, (chain, start, ids, inputs.transpose()?));
                }
                None => chain.close(),
            }
        }
        if steps.is_empty() {
            return Ok(());
        }
        let followers = self.each.iter_mut().filter(|(id, _)| steps.contains_key(id));
        let mut followers: Vec<&mut Follower> = followers.map(|(_, follower)| follower).collect();
        let feeds = followers.iter_mut().zip(steps.values()).map(|(follower, (chain, start, ids, inputs))| Feed {
            tentative: if chain.guesses.is_empty() { 0 } else { ids.len() },
            inputs: inputs.as_deref(),
            ..Feed::new(ids, *start, 1, &mut follower.sequence.pages, None)
        });
        let (width, tokenizer) = (model.graph.exported_width(), self.host.tokenizer()?);
        let results = self.guest.step(&mut feeds.collect::<Vec<_>>())?;
        let (mut hidden, logits) = results.split_at(results.len() - steps.len() * model.vocabulary());
        let rows = followers.iter_mut().zip(steps.into_values()).zip(logits.chunks(model.vocabulary()));
        for ((follower, (chain, _, ids, _)), logits) in rows {
            let own = hidden.split_off(..ids.len() * width).expect("each token has its row");
            follower.last = own[own.len() - width..].to_vec();
            chain.draw(&logits[..logits.len().min(self.host.vocabulary())], |id| tokenizer.is_end(id));
        }
        for Follower { sequence, .. } in followers {
            sequence.advance(sequence.ids.len(), &mut self.guest.context);
        }
        Ok(())
    }

    fn learn(&mut self, Lesson { id, sequence, positions, hidden }: &Lesson, mut tokens: usize) -> Result<(), Error> {
        if !self.join(*id, sequence, 0)? {
            return Ok(());
        }
        let (guest, follower) = (&mut self.guest, self.each.get_mut(id).expect("it has joined"));
        let (model, end) = (guest.setup.model.clone(), positions.end.min(sequence.ids.len() - 1));
        let width = model.graph.embedding.width;
        match positions.start.checked_sub(follower.first).filter(|rows| rows * width <= follower.hidden.len()) {
            Some(rows) => follower.hidden.truncate(rows * width),
            None => (follower.first, follower.hidden) = (positions.start, Vec::new()),
        }
        follower.hidden.extend(*hidden);

        // What a request's end leaves is cached for the next one.
        let is_due = sequence.pending() == 0 || end >= follower.sequence.computed + MOST_BEHIND;
        while is_due && tokens > 0 && follower.sequence.computed < end {
            let own = &mut follower.sequence;
            let from_disk = guest.pages_at_once();
            if own.catch_up(end, from_disk, guest)? || own.computed == end {
                continue;
            }
            let (start, count) =
                (own.computed, (end - own.computed).min(own.until_checkpoint()).min(guest.setup.plan.ubatch));
            let ids = &sequence.ids[start..start + count];
            let inputs = self.block.as_ref().map(|block| block.inputs(&model, follower, start, ids)).transpose()?;
            let own = &mut follower.sequence;
            guest.step(&mut [Feed { inputs: inputs.as_deref(), ..Feed::new(ids, start, 0, &mut own.pages, None) }])?;
            own.advance(start + count, &mut guest.context);
            own.checkpoint_if_due(&mut guest.context);
            tokens = tokens.saturating_sub(count);
        }
        // A block that is far behind makes do without the states between.
        let wanted = follower.sequence.computed.max(end.saturating_sub(MOST_BEHIND)).saturating_sub(1);
        let rows = wanted.saturating_sub(follower.first).min(follower.hidden.len() / width);
        (follower.first, follower.hidden) = (follower.first + rows, follower.hidden[rows * width..].to_vec());
        Ok(())
    }

    fn release(&mut self, id: SequenceId) {
        if let Some(mut follower) = self.each.remove(&id) {
            follower.sequence.end_request(&mut self.guest.context);
            follower.sequence.pages.release(&mut self.guest.context.pool);
        }
    }

    fn guest(&mut self) -> Option<&mut Executor> {
        Some(&mut self.guest)
    }
}
