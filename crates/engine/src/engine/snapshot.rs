//! A sequence or a prefix as bytes.
//!
//! The format is a magic word, a version and the length of a JSON header, as little-endian words of 8, 4 and 4 bytes;
//! then that header; then each page of KV that has a computed position; and then any pages of its state, and of
//! the state at its budget's prefix. The header and each page are followed by a checksum, of the checksum before and
//! of their bytes.

use std::io::{self, Read, Write};

use half::f16;
use outcore_memory::{Key, KvWrite, PageTable};
use outcore_ops::Heads;
use outcore_ops::layout::PAGE;
use serde::{Deserialize, Serialize};

use super::state::Engine;
use crate::checksum::checksum;
use crate::error::{Error, STATE_VERSION, StateError};
use crate::generate::{ActiveRequest, Positions, Sampling, SavedRequest};
use crate::kv::PageReader;
use crate::kv::PageTables;
use crate::notice::Notice;
use crate::runner::ModelRunner;
use crate::sequence::{Budget, Checkpoints, Origin, PrefixId, Salt, Sequence, SequenceId};

const MAGIC: [u8; 8] = *b"OCSTATE\0";
const MAX_HEADER: usize = 256 << 20;
/// Pages of other KV types are less than this many times as long as ours.
const PAGE_RATIO: usize = 4;

/// What a saved state has become.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restored {
    Sequence(SequenceId),
    Prefix(PrefixId),
}

#[derive(Serialize, Deserialize)]
struct Header {
    /// The model's fingerprint.
    model: String,
    root: [u8; 32],
    page_bytes: usize,
    ids: Vec<u32>,
    computed: usize,
    frozen: bool,
    budget: Option<Budget>,
    sampling: Sampling,
    job: Option<SavedRequest>,
    /// The pages of its state, and of its anchor.
    #[serde(default)]
    state_pages: [usize; 2],
    /// The adapter's fingerprint.
    #[serde(default)]
    adapter: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    salt: Option<Salt>,
}

/// What follows a header.
#[derive(Clone, Copy)]
struct SavedPages {
    /// The positions of the sequence's state, and of its anchor.
    computed: usize,
    anchor: usize,
    page_bytes: usize,
    state_pages: [usize; 2],
    /// Whether this engine would compute the same bytes. If not, they are only checked.
    usable: bool,
}

/// A reader or a writer, and the last checksum that has passed it.
struct Checksummed<T> {
    stream: T,
    last: [u8; 16],
}

impl Checksummed<&mut dyn Write> {
    fn write(&mut self, bytes: &[u8]) -> Result<(), StateError> {
        self.last = checksum(&[&self.last, bytes]);
        Ok(self.stream.write_all(bytes).and_then(|()| self.stream.write_all(&self.last))?)
    }
}

impl Checksummed<&mut dyn Read> {
    /// The buffer grows only with the bytes that come.
    fn read(&mut self, length: usize, out: &mut Vec<u8>) -> Result<(), StateError> {
        out.clear();
        self.stream.take(length as u64).read_to_end(out)?;
        let expected = checksum(&[&self.last, out]);
        self.stream.read_exact(&mut self.last)?;
        if self.last == expected { Ok(()) } else { Err(StateError::Damaged) }
    }

    fn header(&mut self) -> Result<Header, StateError> {
        let mut bytes = Vec::new();
        let mut words = [[0; 4]; 2];
        self.stream.take(MAGIC.len() as u64).read_to_end(&mut bytes)?;
        if !MAGIC.starts_with(&bytes) {
            return Err(StateError::Foreign);
        }
        self.stream.read_exact(words.as_flattened_mut())?;
        match words.map(u32::from_le_bytes) {
            [STATE_VERSION, length] if length as usize <= MAX_HEADER => self.read(length as usize, &mut bytes)?,
            [version, _] if version > STATE_VERSION => return Err(StateError::Newer(version)),
            _ => return Err(StateError::Damaged),
        }
        serde_json::from_slice(&bytes).map_err(|_| StateError::Damaged)
    }
}

impl Engine {
    /// Writes a sequence's tokens, KV, budget and sampler, and its request if it has one.
    pub fn save(&mut self, id: SequenceId, out: &mut dyn Write) -> Result<(), Error> {
        let reader = self.runner.kv.reader()?;
        self.write(self.get(id)?, false, &reader, out)
    }

    pub fn save_prefix(&mut self, id: PrefixId, out: &mut dyn Write) -> Result<(), Error> {
        let reader = self.runner.kv.reader()?;
        self.write(self.get_prefix(id)?, true, &reader, out)
    }

    fn write(&self, sequence: &Sequence, frozen: bool, reader: &PageReader, out: &mut dyn Write) -> Result<(), Error> {
        let ModelRunner { kv, model, .. } = &self.runner;
        let &Sequence { computed, budget, sampling, origin, .. } = sequence;

        let graph = &model.graph;
        let page_bytes = kv.page_bytes;
        // Only a budget needs its anchor.
        let states =
            [(&sequence.pages.state, computed), (&sequence.pages.anchor, budget.map_or(0, |_| sequence.anchor))];
        let header = Header {
            model: model.fingerprint()?.into(),
            root: origin.root().0,
            page_bytes,
            ids: sequence.ids.clone(),
            computed,
            frozen,
            budget,
            sampling,
            job: sequence.request.as_ref().and_then(ActiveRequest::save),
            state_pages: states.map(|(_, position)| graph.state.pages(position)),
            adapter: origin.adapter.map(|index| model.adapters.each[index].fingerprint.clone()),
            salt: origin.salt,
        };
        let header = serde_json::to_vec(&header).expect("a header is plain data");
        if header.len() > MAX_HEADER {
            return Err(StateError::Io(io::Error::other("its tokens and logprobs take over 256 MiB")).into());
        }
        let start = [&MAGIC[..], &STATE_VERSION.to_le_bytes(), &(header.len() as u32).to_le_bytes()].concat();
        out.write_all(&start).map_err(StateError::from)?;
        let mut stream = Checksummed { stream: out, last: [0; 16] };
        let mut page = vec![0; page_bytes];
        stream.write(&header)?;
        // What a page does not use may hold what another sequence left there.
        let zeros = |size| &[f16::ZERO; Heads::MAX_KEY_SIZE][..size];
        for (first, &id) in (0..computed).step_by(PAGE).zip(sequence.pages.kv.pages()) {
            reader.read(kv.pool.page(id), &mut page)?;
            graph.fill_page(&mut page, None, first..computed, zeros);
            stream.write(&page)?;
        }
        for (table, position) in states {
            for (index, &id) in table.pages()[..graph.state.pages(position)].iter().enumerate() {
                reader.read(kv.pool.page(id), &mut page)?;
                match graph.state.ring_and_page(index, position) {
                    _ if graph.state.stand_in(index, position) != index => page.fill(0),
                    Some((ring, number)) => graph.fill_page(&mut page, Some(ring), number * PAGE..position, zeros),
                    None => graph.clear_recurrent_page(&mut page, index, position),
                }
                stream.write(&page)?;
            }
        }
        Ok(stream.stream.flush().map_err(StateError::from)?)
    }

    /// Reads one saved state, and no byte more. Pages that the pool has already are shared again, and a request goes on
    /// where it was. KV from other arithmetic or KV types is computed again, with a notice.
    ///
    /// Checksums find damage, and not forgery: restored pages serve other requests too, so trust their source.
    pub fn restore(&mut self, input: &mut dyn Read) -> Result<Restored, Error> {
        let mut stream = Checksummed { stream: input, last: [0; 16] };
        let header = stream.header()?;
        let blank = self.check(&header)?;
        let Header { root, page_bytes, ids, computed, frozen, budget, sampling, job, state_pages, .. } = header;
        let context = self.plan().context;
        let model = &self.runner.model;
        model.tokenizer()?;
        let request =
            job.map(|job| ActiveRequest::restore(job, sampling, &ids, computed, model).ok_or(StateError::Damaged));
        let request = request.transpose()?;
        let running = request.as_ref().filter(|request| request.is_running());
        if running.is_some() && ids.len() > budget.map_or(context, Budget::end) {
            return Err(Error::PromptTooLong { tokens: ids.len(), context });
        }
        let positions = running.map_or(Positions::exactly(computed), |request| request.needs(ids.len(), context));

        let shape = blank.origin.state;
        let anchor = budget.filter(|_| !shape.is_none()).map_or(0, |budget| blank.frozen_length(budget.prefix));
        let usable = (root, page_bytes) == (blank.origin.root().0, self.runner.kv.page_bytes)
            && state_pages == [computed, anchor].map(|position| shape.pages(position));
        let saved = SavedPages { computed, anchor, page_bytes, state_pages, usable };
        let pool = &mut self.runner.kv.pool;
        let start = blank.continued(ids, computed, pool).with_tree(if usable { computed } else { 0 }, pool);
        let admitted = start.admit_into(&mut PageTables::default(), positions, pool)?;
        let mut sequence = admitted.sequence;
        let read = self.read_pages(&mut stream, &mut sequence, saved);
        read.inspect_err(|_| sequence.pages.release(&mut self.runner.kv.pool))?;
        sequence.shrink(admitted.end, &mut self.runner.kv.pool);
        if !usable && computed > 0 {
            self.runner.notices.push(Notice::StateRecomputed { tokens: computed });
        }
        sequence.request = request;
        sequence.checkpoints = Checkpoints::after(computed);
        Ok(if frozen {
            Restored::Prefix(self.insert_prefix(sequence))
        } else {
            Restored::Sequence(self.add_sequence(sequence))
        })
    }

    /// Returns an empty sequence with the header's settings.
    fn check(&self, header: &Header) -> Result<Sequence, Error> {
        let Header { ids, computed, frozen, budget, page_bytes, .. } = header;
        if header.model != self.runner.model.fingerprint()? {
            return Err(StateError::OtherModel.into());
        }
        let loaded = |own: &String| self.runner.model.adapters.each.iter().position(|it| it.fingerprint == *own);
        let adapter = header.adapter.as_ref().map(|own| loaded(own).ok_or(StateError::OtherAdapter)).transpose()?;
        let origin = Origin { salt: header.salt, ..self.origin(adapter)? };
        let blank = Sequence { budget: *budget, sampling: header.sampling, ..Sequence::new(origin) };
        let sound = *computed <= ids.len()
            && (!frozen || *computed == blank.frozen_length(ids.len()) && budget.is_none() && header.job.is_none())
            && budget.is_none_or(|it| it.prefix <= ids.len().min(computed + 1) && ids.len() <= it.end())
            && *page_bytes <= PAGE_RATIO * self.runner.kv.page_bytes
            && header.sampling.check().is_ok()
            && self.runner.model.check_ids(ids).is_ok();
        if !sound {
            return Err(StateError::Damaged.into());
        }
        // An answer's last token needs no room.
        let tokens = budget.map_or(ids.len().saturating_sub(1).max(*computed), Budget::end);
        let context = self.plan().context;
        if tokens > context {
            return Err(Error::PromptTooLong { tokens, context });
        }
        if *frozen { self.check_prefix_room(ids) } else { self.check_sequence_room() }.map(|()| blank)
    }

    fn read_pages(
        &mut self,
        stream: &mut Checksummed<&mut dyn Read>,
        sequence: &mut Sequence,
        saved: SavedPages,
    ) -> Result<(), Error> {
        self.wake(None)?;
        self.read_kv(stream, sequence, saved)?;
        if saved.usable {
            return self.read_states(stream, sequence, saved.anchor);
        }
        let mut page = Vec::new();
        saved
            .state_pages
            .into_iter()
            .flat_map(|count| 0..count)
            .try_for_each(|_| stream.read(saved.page_bytes, &mut page))?;
        self.recompute(sequence, saved)
    }

    fn recompute(
        &mut self,
        sequence: &mut Sequence,
        SavedPages { anchor, computed, .. }: SavedPages,
    ) -> Result<(), Error> {
        sequence.fill(anchor, &mut self.runner)?;
        let pages = sequence.pages.state.pages()[..sequence.origin.state.pages(anchor)].to_vec();
        let count = pages.len();
        self.runner.kv.pool.assign(&mut sequence.pages.anchor, pages, count, 0)?;
        sequence.anchor = anchor;
        sequence.fill(computed, &mut self.runner)
    }

    /// Takes a sequence's state and then its anchor, once it has its KV.
    fn read_states(
        &mut self,
        stream: &mut Checksummed<&mut dyn Read>,
        sequence: &mut Sequence,
        anchor: usize,
    ) -> Result<(), Error> {
        let [own, anchored] = [sequence.computed, anchor].map(|position| sequence.state_keys(position));
        self.read_state(stream, &mut sequence.pages.state, sequence.computed, &own, 0)?;
        // An anchor that the pool has already takes no more room.
        let pool = &mut self.runner.kv.pool;
        let table = &mut sequence.pages.anchor;
        let known: Vec<_> = anchored.iter().map_while(|key| pool.find(key)).collect();
        let count = known.len();
        pool.assign(table, known, count, anchored.len() - count)?;
        self.read_state(stream, table, anchor, &anchored, count)?;
        sequence.anchor = anchor;
        Ok(())
    }

    /// Reads a page for each key, and takes those from the index `first` on.
    fn read_state(
        &mut self,
        stream: &mut Checksummed<&mut dyn Read>,
        table: &mut PageTable,
        position: usize,
        keys: &[Key],
        first: usize,
    ) -> Result<(), Error> {
        self.runner.prepare_layout()?;
        let ModelRunner { kv, model, .. } = &mut self.runner;
        let mut page = Vec::new();
        for (index, &key) in keys.iter().enumerate() {
            stream.read(kv.page_bytes, &mut page)?;
            if index >= first {
                let copy = |_, out: &mut [u8]| {
                    out.copy_from_slice(&page);
                    true
                };
                kv.import(table, index..index + 1, copy)?;
                if model.graph.state.stand_in(index, position) == index {
                    kv.pool.seal(table, index, key);
                }
            }
        }
        Ok(())
    }

    /// Checks every page of KV, and takes those that are usable and that the sequence lacks.
    fn read_kv(
        &mut self,
        stream: &mut Checksummed<&mut dyn Read>,
        sequence: &mut Sequence,
        saved: SavedPages,
    ) -> Result<(), Error> {
        let mut page = Vec::new();
        let mut end = 0;
        while end < saved.computed {
            self.runner.prepare_layout()?;
            let start = end;
            end = saved.computed.min(start + self.runner.pages_at_once() * PAGE);
            let ModelRunner { kv, device, .. } = &mut self.runner;
            let wanted = start.max(sequence.computed)..if saved.usable { end } else { 0 };
            if !wanted.is_empty() {
                kv.prepare(&mut [KvWrite { table: &mut sequence.pages.kv, positions: wanted.clone() }], &mut [])?;
            }
            for index in start / PAGE..end.div_ceil(PAGE) {
                stream.read(saved.page_bytes, &mut page)?;
                if !wanted.is_empty() && index >= wanted.start / PAGE {
                    let place = kv.pool.page(sequence.pages.kv.pages()[index]).place();
                    device.backend.write(place.expect("it is to be written"), &page)?;
                }
            }
            if !wanted.is_empty() {
                sequence.advance(end, kv);
            }
        }
        Ok(())
    }
}
