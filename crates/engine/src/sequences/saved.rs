//! A sequence or a prefix as bytes.
//!
//! The format is a magic word, a version and the length of a JSON header, as little-endian words of 8, 4 and 4 bytes;
//! then that header; then each page of history that has a computed position; and then any pages of its state, and of
//! the state at its budget's prefix. The header and each page are followed by a checksum, of the checksum before and
//! of their bytes.

use std::io::{self, ErrorKind, Read, Write};

use half::f16;
use outcore_memory::{Key, PageTable};
use outcore_ops::Heads;
use outcore_ops::layout::PAGE;
use serde::{Deserialize, Serialize};

use super::checkpoints::Checkpoints;
use super::sequence::{Budget, Origin, Salt, Sequence};
use super::{Engine, PrefixId, SequenceId};
use crate::checksum::checksum;
use crate::context::Tables;
use crate::executor::Executor;
use crate::generation::{Job, SavedJob};
use crate::{Error, Notice, Sampling};

const MAGIC: [u8; 8] = *b"OCSTATE\0";
const VERSION: u32 = 1;
const MAX_HEADER: usize = 256 << 20;
/// Pages of other KV types are less than this many times as long as ours.
const PAGE_RATIO: usize = 4;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StateError {
    #[error("this is not a saved outcore state\n  give bytes that `save` has written")]
    Foreign,
    #[error("this state has version {0} of the format, and this release reads up to {VERSION}\n  update outcore")]
    Newer(u32),
    #[error("the saved state is cut short\n  save it again, or start from its prompt")]
    Cut,
    #[error("the saved state is damaged\n  save it again, or start from its prompt")]
    Damaged,
    #[error("this state was saved with another model\n  load that model, or start from its prompt")]
    OtherModel,
    #[error("this state was saved with an adapter that is not loaded\n  load that adapter, or start from its prompt")]
    OtherAdapter,
    #[error("cannot read or write the saved state: {0}\n  check its file and its disk")]
    Io(io::Error),
}

impl From<io::Error> for StateError {
    fn from(error: io::Error) -> Self {
        if error.kind() == ErrorKind::UnexpectedEof { Self::Cut } else { Self::Io(error) }
    }
}

/// What a saved state has become.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restored {
    Sequence(SequenceId),
    Prefix(PrefixId),
}

#[derive(Serialize, Deserialize)]
struct Header {
    /// From [`crate::context::Identity`].
    model: String,
    root: [u8; 32],
    page_bytes: usize,
    ids: Vec<u32>,
    computed: usize,
    frozen: bool,
    budget: Option<Budget>,
    sampling: Sampling,
    job: Option<SavedJob>,
    /// The pages of its state, and of its anchor.
    #[serde(default)]
    state_pages: [usize; 2],
    /// Its fingerprint.
    #[serde(default)]
    adapter: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    salt: Option<Salt>,
}

/// A reader or a writer, and the last checksum that has passed it.
struct Chain<T>(T, [u8; 16]);

impl Chain<&mut dyn Write> {
    fn write(&mut self, bytes: &[u8]) -> Result<(), StateError> {
        self.1 = checksum(&[&self.1, bytes]);
        Ok(self.0.write_all(bytes).and_then(|()| self.0.write_all(&self.1))?)
    }
}

impl Chain<&mut dyn Read> {
    /// The buffer grows only with the bytes that come.
    fn read(&mut self, length: usize, out: &mut Vec<u8>) -> Result<(), StateError> {
        out.clear();
        self.0.take(length as u64).read_to_end(out)?;
        let expected = checksum(&[&self.1, out]);
        self.0.read_exact(&mut self.1)?;
        if self.1 == expected { Ok(()) } else { Err(StateError::Damaged) }
    }

    fn header(&mut self) -> Result<Header, StateError> {
        let (mut bytes, mut words) = (Vec::new(), [[0; 4]; 2]);
        self.0.take(MAGIC.len() as u64).read_to_end(&mut bytes)?;
        if !MAGIC.starts_with(&bytes) {
            return Err(StateError::Foreign);
        }
        self.0.read_exact(words.as_flattened_mut())?;
        match words.map(u32::from_le_bytes) {
            [VERSION, length] if length as usize <= MAX_HEADER => self.read(length as usize, &mut bytes)?,
            [version, _] if version > VERSION => return Err(StateError::Newer(version)),
            _ => return Err(StateError::Damaged),
        }
        serde_json::from_slice(&bytes).map_err(|_| StateError::Damaged)
    }
}

impl Engine {
    /// Writes a sequence's tokens, history, budget and sampler, and its request if it has one.
    pub fn save(&mut self, id: SequenceId, out: &mut dyn Write) -> Result<(), Error> {
        let memory = self.executor.setup.processor.backend().writer();
        self.write(self.get(id)?, false, &*memory, out)
    }

    pub fn save_prefix(&mut self, id: PrefixId, out: &mut dyn Write) -> Result<(), Error> {
        let memory = self.executor.setup.processor.backend().writer();
        self.write(self.get_prefix(id)?, true, &*memory, out)
    }

    fn write(
        &self,
        sequence: &Sequence,
        frozen: bool,
        memory: &dyn outcore_ops::Writer,
        out: &mut dyn Write,
    ) -> Result<(), Error> {
        let (Executor { context, setup, .. }, &Sequence { computed, budget, sampling, .. }) =
            (&self.executor, sequence);
        context.check()?;
        let (model, root, page_bytes) = (self.identity.model.clone(), sequence.origin.root().0, context.page_bytes);
        let (ids, job) = (sequence.ids.clone(), sequence.job.as_ref().and_then(Job::save));
        let (graph, Tables { history, state, anchor }) = (&setup.model.graph, &sequence.pages);
        // Only a budget needs its anchor.
        let states = [(state, computed), (anchor, budget.map_or(0, |_| sequence.anchor))];
        let state_pages = states.map(|(_, position)| graph.state.pages(position));
        let adapter = sequence.origin.adapter.map(|index| setup.model.adapters.each[index].fingerprint.clone());
        let salt = sequence.origin.salt;
        let header = Header {
            model,
            root,
            page_bytes,
            ids,
            computed,
            frozen,
            budget,
            sampling,
            job,
            state_pages,
            adapter,
            salt,
        };
        let header = serde_json::to_vec(&header).expect("a header is plain data");
        if header.len() > MAX_HEADER {
            return Err(StateError::Io(io::Error::other("its tokens and logprobs take over 256 MiB")).into());
        }
        let start = [&MAGIC[..], &VERSION.to_le_bytes(), &(header.len() as u32).to_le_bytes()].concat();
        out.write_all(&start).map_err(StateError::from)?;
        let (mut chain, mut page) = (Chain(out, [0; 16]), vec![0; page_bytes]);
        chain.write(&header)?;
        // What a page does not use may hold what another sequence left there.
        let zeros = |size| &[f16::ZERO; Heads::MAX_SIZE][..size];
        for (first, &id) in (0..computed).step_by(PAGE).zip(history.pages()) {
            context.spill.read_page(memory, context.pool.page(id), &mut page)?;
            graph.fill_page(&mut page, None, computed - first, zeros);
            chain.write(&page)?;
        }
        for (table, position) in states {
            for (index, &id) in table.pages()[..graph.state.pages(position)].iter().enumerate() {
                context.spill.read_page(memory, context.pool.page(id), &mut page)?;
                match graph.state.ring_and_page(index, position) {
                    _ if graph.state.stand_in(index, position) != index => page.fill(0),
                    Some((ring, number)) => graph.fill_page(&mut page, Some(ring), position - number * PAGE, zeros),
                    None => page[graph.state.heads_in(index) * graph.state.head_bytes..].fill(0),
                }
                chain.write(&page)?;
            }
        }
        Ok(chain.0.flush().map_err(StateError::from)?)
    }

    /// Reads one saved state, and no byte more. Pages that the pool has already are shared again, and a request goes on
    /// where it was. History from other arithmetic or KV types is computed again, with a notice.
    ///
    /// Checksums find damage, and not forgery: restored pages serve other requests too, so trust their source.
    pub fn restore(&mut self, input: &mut dyn Read) -> Result<Restored, Error> {
        let mut chain = Chain(input, [0; 16]);
        let header = chain.header()?;
        let blank = self.check(&header)?;
        let Header { root, page_bytes, ids, computed, frozen, budget, sampling, job, state_pages, .. } = header;
        let (longest, model) = (self.plan().context, &self.executor.setup.model);
        model.tokenizer()?;
        let job = job.map(|job| Job::restore(job, sampling, &ids, computed, model).ok_or(StateError::Damaged));
        let job = job.transpose()?;
        let running = job.as_ref().filter(|job| job.is_running());
        if running.is_some() && ids.len() > budget.map_or(longest, Budget::end) {
            return Err(Error::PromptTooLong { tokens: ids.len(), context: longest });
        }
        let [least, most] = running.map_or([computed; 2], |job| job.needs(ids.len(), longest));

        let (pool, shape) = (&mut self.executor.context.pool, blank.origin.state);
        let anchor = budget.filter(|_| !shape.is_none()).map_or(0, |budget| blank.frozen_length(budget.prefix));
        let usable = (root, page_bytes) == (blank.origin.root().0, self.executor.context.page_bytes)
            && state_pages == [computed, anchor].map(|position| shape.pages(position));
        let start = blank.continued(ids, computed, pool).with_tree(if usable { computed } else { 0 }, pool);
        let (mut sequence, end) = start.admit_into(&mut Tables::default(), [least, most, longest], pool)?;
        let read =
            self.read_pages(&mut chain, &mut sequence, [computed, page_bytes], usable).and_then(|()| match usable {
                true => self.read_states(&mut chain, &mut sequence, anchor),
                false => {
                    let mut page = Vec::new();
                    state_pages
                        .into_iter()
                        .flat_map(|count| 0..count)
                        .try_for_each(|_| chain.read(page_bytes, &mut page))?;
                    self.recompute(&mut sequence, [anchor, computed])
                }
            });
        let pool = &mut self.executor.context.pool;
        read.inspect_err(|_| sequence.pages.release(pool))?;
        sequence.resize([end, longest], pool);
        if !usable && computed > 0 {
            self.executor.setup.notices.push(Notice::StateRecomputed { tokens: computed });
        }
        (sequence.job, sequence.checkpoints) = (job, Checkpoints::after(computed));
        Ok(if frozen {
            Restored::Prefix(self.insert_prefix(sequence))
        } else {
            Restored::Sequence(self.add_sequence(sequence))
        })
    }

    /// Returns an empty sequence with the header's settings.
    fn check(&self, header: &Header) -> Result<Sequence, Error> {
        let Header { ids, computed, frozen, budget, page_bytes, .. } = header;
        if header.model != self.identity.model {
            return Err(StateError::OtherModel.into());
        }
        let loaded =
            |own: &String| self.executor.setup.model.adapters.each.iter().position(|it| it.fingerprint == *own);
        let adapter = header.adapter.as_ref().map(|own| loaded(own).ok_or(StateError::OtherAdapter)).transpose()?;
        let origin = Origin { salt: header.salt, ..self.origin(adapter)? };
        let blank = Sequence { budget: *budget, sampling: header.sampling, ..Sequence::new(origin) };
        let sound = *computed <= ids.len()
            && (!frozen || *computed == blank.frozen_length(ids.len()) && budget.is_none() && header.job.is_none())
            && budget.is_none_or(|it| it.prefix <= ids.len().min(computed + 1) && ids.len() <= it.end())
            && *page_bytes <= PAGE_RATIO * self.executor.context.page_bytes
            && header.sampling.check().is_ok()
            && self.executor.setup.model.check_ids(ids).is_ok();
        if !sound {
            return Err(StateError::Damaged.into());
        }
        // An answer's last token needs no room.
        let (tokens, context) =
            (budget.map_or(ids.len().saturating_sub(1).max(*computed), Budget::end), self.plan().context);
        if tokens > context {
            return Err(Error::PromptTooLong { tokens, context });
        }
        if *frozen { self.check_prefix_room(ids) } else { self.check_sequence_room() }.map(|()| blank)
    }

    fn recompute(&mut self, sequence: &mut Sequence, [anchor, computed]: [usize; 2]) -> Result<(), Error> {
        sequence.fill(anchor, &mut self.executor)?;
        let pages = sequence.pages.state.pages()[..sequence.origin.state.pages(anchor)].to_vec();
        let count = pages.len();
        self.executor.context.pool.assign(&mut sequence.pages.anchor, pages, count, 0)?;
        sequence.anchor = anchor;
        sequence.fill(computed, &mut self.executor)
    }

    /// Takes a sequence's state and then its anchor, once it has its history.
    fn read_states(
        &mut self,
        chain: &mut Chain<&mut dyn Read>,
        sequence: &mut Sequence,
        anchor: usize,
    ) -> Result<(), Error> {
        let [own, anchored] = [sequence.computed, anchor].map(|position| sequence.state_keys(position));
        self.read_state(chain, &mut sequence.pages.state, (sequence.computed, &own), 0)?;
        // An anchor that the pool has already takes no more room.
        let (pool, table) = (&mut self.executor.context.pool, &mut sequence.pages.anchor);
        let known: Vec<_> = anchored.iter().map_while(|key| pool.find(key)).collect();
        let count = known.len();
        pool.assign(table, known, count, anchored.len() - count)?;
        self.read_state(chain, table, (anchor, &anchored), count)?;
        sequence.anchor = anchor;
        Ok(())
    }

    /// Reads a page for each key, and takes those from the index `first` on.
    fn read_state(
        &mut self,
        chain: &mut Chain<&mut dyn Read>,
        table: &mut PageTable,
        (position, keys): (usize, &[Key]),
        first: usize,
    ) -> Result<(), Error> {
        self.executor.change_layout()?;
        let (Executor { context, setup, .. }, mut page) = (&mut self.executor, Vec::new());
        for (index, &key) in keys.iter().enumerate() {
            chain.read(context.page_bytes, &mut page)?;
            if index >= first {
                let copy = |_, out: &mut [u8]| {
                    out.copy_from_slice(&page);
                    true
                };
                context.import(setup.processor.backend(), table, index..index + 1, copy)?;
                if setup.model.graph.state.stand_in(index, position) == index {
                    context.pool.seal(table, index, key);
                }
            }
        }
        Ok(())
    }

    /// Checks every page, and takes those that are `usable` and that the sequence lacks.
    fn read_pages(
        &mut self,
        chain: &mut Chain<&mut dyn Read>,
        sequence: &mut Sequence,
        [computed, page_bytes]: [usize; 2],
        usable: bool,
    ) -> Result<(), Error> {
        let (mut end, mut page) = (0, Vec::new());
        while end < computed {
            self.executor.change_layout()?;
            let start = end;
            end = computed.min(start + self.executor.pages_at_once() * PAGE);
            let Executor { context, setup, .. } = &mut self.executor;
            let wanted = start.max(sequence.computed)..if usable { end } else { 0 };
            if !wanted.is_empty() {
                context.prepare(
                    setup.processor.backend(),
                    &mut [(&mut sequence.pages.history, wanted.clone())],
                    &mut [],
                )?;
            }
            let memory = setup.processor.backend().writer();
            for index in start / PAGE..end.div_ceil(PAGE) {
                chain.read(page_bytes, &mut page)?;
                if !wanted.is_empty() && index >= wanted.start / PAGE {
                    let place = context.pool.page(sequence.pages.history.pages()[index]).place();
                    memory.write(place.expect("it is to be written"), &page)?;
                }
            }
            if !wanted.is_empty() {
                sequence.advance(end, context);
            }
        }
        Ok(())
    }
}
