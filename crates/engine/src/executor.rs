//! A loaded model, and the one kind of step that it takes.

use outcore_cpu::Helper;
use outcore_memory::{PagePool, PageTable};
use outcore_ops::probe::Random;
use outcore_ops::{Inputs, Misses, PageClass, Path, Run};

use crate::loader::Reader;
use crate::tiers::Tiers;
use crate::{Bytes, Error, Notice, Progress, Setup, Tier, Usage, system, workers};

/// The tokens whose inputs one thread fills at a time. Fewer are not worth starting a thread for.
const TOKENS_A_TASK: usize = 64;

/// One sequence's part of a step.
pub(crate) struct Feed<'a> {
    pub ids: &'a [u32],
    /// The position of the first id.
    pub start: usize,
    /// How many of the last ids give logits.
    pub outputs: usize,
    pub pages: &'a PageTable,
}

pub(crate) struct Executor {
    pub setup: Setup,
    pub tiers: Tiers,
    pool: PagePool,
    threads: usize,
}

impl Executor {
    pub fn load(mut setup: Setup, progress: Progress) -> Result<Self, Error> {
        let pool = setup.allocate()?;
        let (layout, threads, on_disk) = (setup.plan.layout.clone(), setup.options.threads(), setup.plan.on_disk);
        // RAM that cannot be pinned can still cache the files.
        let beyond_ram = on_disk > Bytes::ZERO && !setup.terms.ram_withheld;
        if beyond_ram {
            setup.notices.push(Notice::OnDisk(on_disk));
        } else if on_disk > Bytes::ZERO {
            setup.note_refusal(Tier::Ram);
        }
        let (reader, writer) = (Reader::new(&setup.model, threads, beyond_ram)?, setup.processor.backend().writer());
        reader.load(&*writer, &layout, progress)?;

        let placement = &layout.decode.placement;
        let shares =
            placement.misses == Misses::Cpu || placement.matrices.iter().flatten().any(|run| run.path == Path::Cpu);
        let helper = shares.then(|| Helper::new(setup.options.isa(), setup.threads)).transpose()?;
        let tiers = Tiers::new(layout, reader, writer, helper, setup.terms.rates.link.unwrap_or(0.0));
        let mut executor = Self { setup, tiers, pool, threads };
        if executor.setup.processor.description().is_some() {
            // A GPU compiles kernels on first use, which would stall the first answer halfway.
            let mut pages = PageTable::default();
            executor.extend(&mut pages, 1)?;
            executor.step(&[Feed { ids: &[0], start: 0, outputs: 1, pages: &pages }])?;
            executor.truncate(&mut pages, 0);
        }
        Ok(executor)
    }

    pub fn extend(&mut self, pages: &mut PageTable, positions: usize) -> Result<(), Error> {
        let backend = self.setup.processor.backend();
        let result = self.pool.extend(pages, positions, &mut |slab, tier, bytes| backend.allocate(slab, tier, bytes));
        if self.pool.arena().demoted() {
            self.setup.note_refusal(Tier::Vram);
        }
        Ok(result?)
    }

    pub fn truncate(&mut self, pages: &mut PageTable, positions: usize) {
        self.pool.truncate(pages, positions);
    }

    /// Runs a ragged batch, whose pages must exist, and returns a row of logits for each output.
    pub fn step(&mut self, feeds: &[Feed]) -> Result<&[f32], Error> {
        let (model, backend) = (&self.setup.model, self.setup.processor.backend());
        let (embedding, rope) = (&model.graph.embedding, &model.graph.rope);
        let table = model.tensor(&embedding.name);
        let tokens: Vec<(&u32, usize)> = feeds.iter().flat_map(|feed| feed.ids.iter().zip(feed.start..)).collect();
        self.tiers.prepare(backend, tokens.len())?;
        let inputs = backend.inputs(tokens.len());
        let embeddings = inputs.embeddings.chunks_mut(TOKENS_A_TASK * embedding.width);
        let rotations = inputs.rotations.chunks_mut(TOKENS_A_TASK * rope.width());
        let rows = embeddings.zip(rotations).map(|(embeddings, rotations)| Inputs { embeddings, rotations });
        let tasks = tokens.chunks(TOKENS_A_TASK).zip(rows);
        let fill = |_: &mut (), (tokens, inputs): (&[(&u32, usize)], Inputs)| {
            let rows = inputs.embeddings.chunks_mut(embedding.width).zip(inputs.rotations.chunks_mut(rope.width()));
            for (&(&id, position), (values, rotations)) in tokens.iter().zip(rows) {
                model.file.read_f32(table, id as usize..id as usize + 1, values)?;
                values.iter_mut().for_each(|value| *value *= embedding.scale);
                rope.rotations(position, rotations);
            }
            Ok::<_, Error>(())
        };
        workers::share(&mut vec![(); self.threads.min(tasks.len())], tasks, fill, &mut || Ok(()))?;

        let runs = feeds.iter().map(|&Feed { ids, start, outputs, pages }| Run {
            start,
            tokens: ids.len(),
            outputs,
            pages: pages.pages(),
        });
        Ok(self.tiers.step(backend, &runs.collect::<Vec<_>>())?)
    }

    /// Fills the pages of the first `positions` with seeded keys and values, in place of a history.
    pub fn invent_history(&mut self, pages: &PageTable, positions: usize, seed: u64) -> Result<(), Error> {
        /// Each page is a window on one stream of values, at one of this many offsets.
        const OFFSETS: usize = 1 << 16;
        let (writer, mut random) = (self.setup.processor.backend().writer(), Random(seed));
        for class in PageClass::ALL {
            let values = self.setup.model.graph.page_bytes[class] / size_of::<half::f16>();
            let stream: Vec<half::f16> = (0..values + OFFSETS).map(|_| half::f16::from_f32(random.signed())).collect();
            let filled = &pages.pages()[class][..positions.div_ceil(outcore_ops::layout::PAGE)];
            let windows = filled.iter().map(|&page| (page, &stream[random.below(OFFSETS)..][..values]));
            let write = |_: &mut (), (page, window)| writer.write(page, bytemuck::cast_slice(window));
            workers::share(&mut vec![(); self.threads], windows, write, &mut || Ok(()))?;
        }
        Ok(())
    }

    /// Slabs are kept until the end, so what is held now is their peak.
    pub fn peak_bytes(&self) -> Usage {
        let arena = self.pool.arena();
        let ram = system::peak_resident().unwrap_or(arena.usage().ram);
        Usage { vram: arena.slab_bytes(Tier::Vram), ram, disk: Bytes::ZERO }
    }
}
