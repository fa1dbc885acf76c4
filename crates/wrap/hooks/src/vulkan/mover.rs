//! The residency's driver: blocks are allocations, and views are sparse buffers.
//!
//! A block is copied through a plain buffer over all of it, on a queue whose family may not own the program's buffers.
//! Vulkan promises neither such aliasing nor contents across families, but buffers are linear on every desktop driver.

use std::slice;
use std::time::Duration;

use ash::vk::{self, Handle};
use outcore_residency::{Ability, Binding, Block, Copier, Driver, Error, PIECE, Result, Tier, Transfer};
use outcore_system::Bytes;

use super::buffers::Sparse;
use super::chain::Adopt;
use super::failure;
use super::instance::Card;
use super::queues::Queues;

pub struct Mover {
    pub raw: ash::Device,
    pub card: Card,
    pub queues: Queues,
    pub sparse: Option<Sparse>,
    pub adopt: Adopt,
    pub has_addresses: bool,
}

impl Mover {
    pub fn chunk_type(&self, tier: Tier) -> Option<u32> {
        self.card.heaps.choose(tier, self.sparse?.types)
    }

    pub fn allocate(&self, size: Bytes, kind: u32) -> Result<vk::DeviceMemory> {
        let mut flags = vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
        let info = vk::MemoryAllocateInfo::default().allocation_size(size.0).memory_type_index(kind);
        let info = if self.has_addresses { info.push_next(&mut flags) } else { info };
        // SAFETY: the type is the card's, and the flag's feature is on.
        unsafe { self.raw.allocate_memory(&info, None) }.map_err(failure("vkAllocateMemory", size))
    }

    /// `choose` picks the type among those that its buffer allows.
    fn block(&self, size: Bytes, tier: Tier, choose: impl FnOnce(u32) -> Option<u32>) -> Result<Block> {
        let usage = vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
        let info = vk::BufferCreateInfo::default().size(size.0).usage(usage);
        let failed = failure("vkCreateBuffer", size);
        // SAFETY: both objects are new, and made for each other.
        unsafe {
            let buffer = self.raw.create_buffer(&info, None).map_err(&failed)?;
            let needs = self.raw.get_buffer_memory_requirements(buffer);
            let mut block = Block { handle: 0, window: buffer.as_raw(), size, tier };
            let back = || {
                let memory =
                    self.allocate(Bytes(needs.size), choose(needs.memory_type_bits).ok_or(Error::NoRoom(size))?)?;
                block.handle = memory.as_raw();
                self.raw.bind_buffer_memory(buffer, memory, 0).map_err(&failed)
            };
            back().map(|()| block).inspect_err(|_| self.destroy(block))
        }
    }

    fn rebind(&self, bindings: &[Binding], memory: impl Fn(&Binding) -> (u64, u64)) -> Result<()> {
        let range = |binding| {
            let (handle, memory_offset) = memory(binding);
            let range = vk::SparseMemoryBind::default().resource_offset(binding.in_view.0).size(binding.size.0);
            range.memory(vk::DeviceMemory::from_raw(handle)).memory_offset(memory_offset)
        };
        let buffers = bindings.chunk_by(|a, b| a.view.target == b.view.target);
        let buffers: Vec<(u64, Vec<_>)> =
            buffers.map(|own| (own[0].view.target, own.iter().map(range).collect())).collect();
        let infos = buffers.iter().map(|(target, ranges)| {
            vk::SparseBufferMemoryBindInfo::default().buffer(vk::Buffer::from_raw(*target)).binds(ranges)
        });
        let infos: Vec<_> = infos.collect();
        if infos.is_empty() {
            return Ok(());
        }
        let info = vk::BindSparseInfo::default().buffer_binds(&infos);
        let queue = self.queues.bind_queue();
        // SAFETY: views and blocks are live and in whole pages, and no work uses these ranges.
        queue.run(&self.raw, |fence| unsafe { self.raw.queue_bind_sparse(queue.handle, &[info], fence) })
    }
}

impl Driver for Mover {
    fn ability(&self) -> Ability {
        match [Tier::Vram, Tier::Ram].map(|tier| self.chunk_type(tier)) {
            [None, _] => Ability::Places,
            [_, None] => Ability::Sleeps,
            _ => Ability::Moves,
        }
    }

    fn free_vram(&self) -> Result<Bytes> {
        Ok(self.card.free())
    }

    fn drain(&self, patience: Duration) -> Result<()> {
        self.queues.drain(&self.raw, patience)
    }

    fn create(&self, size: Bytes, tier: Tier, _: u64) -> Result<Block> {
        self.block(size, tier, |types| {
            self.chunk_type(tier).filter(|&kind| types >> kind & 1 == 1 && self.card.has_room(kind, size))
        })
    }

    fn destroy(&self, block: Block) {
        // SAFETY: both are ours or null, and no work uses them.
        unsafe {
            self.raw.destroy_buffer(vk::Buffer::from_raw(block.window), None);
            self.raw.free_memory(vk::DeviceMemory::from_raw(block.handle), None);
        }
    }

    fn bind(&self, bindings: &[Binding]) -> Result<()> {
        self.rebind(bindings, |binding| (binding.block.handle, binding.in_block.0))
    }

    fn unbind(&self, bindings: &[Binding]) {
        // A range that stays bound is bound anew before any work can reach it.
        if self.queues.can_bind(&self.raw, Duration::ZERO) {
            self.rebind(bindings, |_| (0, 0)).ok();
        }
    }

    fn copier(&self) -> Result<Box<dyn Copier + '_>> {
        let staging = self.block(Bytes::of(PIECE), Tier::Ram, |types| self.card.heaps.staging(types))?;
        let mut copier = QueueCopier {
            mover: self,
            staging,
            mapped: std::ptr::null_mut(),
            pool: Default::default(),
            commands: Default::default(),
        };
        let failed = failure("setting up a Vulkan copy", staging.size);
        let pool = vk::CommandPoolCreateInfo::default().queue_family_index(self.queues.copy_queue().family);
        // SAFETY: all these objects are new, and the copier's own.
        unsafe {
            let memory = vk::DeviceMemory::from_raw(staging.handle);
            copier.mapped = self.raw.map_memory(memory, 0, vk::WHOLE_SIZE, Default::default()).map_err(&failed)?.cast();
            copier.pool = self.raw.create_command_pool(&pool, None).map_err(&failed)?;
            let info = vk::CommandBufferAllocateInfo::default().command_pool(copier.pool).command_buffer_count(1);
            copier.commands = self.raw.allocate_command_buffers(&info).map_err(&failed)?[0];
            (self.adopt)(self.raw.handle(), copier.commands.as_raw() as _).result().map_err(&failed)?;
        }
        Ok(Box::new(copier))
    }
}

struct QueueCopier<'a> {
    mover: &'a Mover,
    staging: Block,
    mapped: *mut u8,
    pool: vk::CommandPool,
    commands: vk::CommandBuffer,
}

impl QueueCopier<'_> {
    fn transfer(&self, (from, source): (Block, usize), (to, target): (Block, usize), size: usize) -> Result<()> {
        use vk::{AccessFlags as Access, PipelineStageFlags as Stage};
        let raw = &self.mover.raw;
        let commands = self.commands;
        let queue = self.mover.queues.copy_queue();
        let region = vk::BufferCopy { src_offset: source as u64, dst_offset: target as u64, size: size as u64 };
        let any = Access::MEMORY_READ | Access::MEMORY_WRITE;
        let barriers = [vk::MemoryBarrier::default().src_access_mask(Access::MEMORY_WRITE).dst_access_mask(any)];
        // SAFETY: the last transfer has ended, both ranges are inside their blocks, and `run` holds the queue.
        queue.run(raw, |fence| unsafe {
            let barrier = |to| {
                raw.cmd_pipeline_barrier(commands, Stage::ALL_COMMANDS, to, Default::default(), &barriers, &[], &[])
            };
            raw.reset_command_pool(self.pool, Default::default())?;
            raw.begin_command_buffer(commands, &Default::default())?;
            barrier(Stage::TRANSFER);
            raw.cmd_copy_buffer(
                commands,
                vk::Buffer::from_raw(from.window),
                vk::Buffer::from_raw(to.window),
                &[region],
            );
            barrier(Stage::ALL_COMMANDS | Stage::HOST);
            raw.end_command_buffer(commands)?;
            raw.queue_submit(queue.handle, &[vk::SubmitInfo::default().command_buffers(&[commands])], fence)
        })
    }
}

impl Copier for QueueCopier<'_> {
    fn copy(&mut self, Transfer { from, source_offset, to, target_offset, size }: Transfer) -> Result<()> {
        self.transfer((from, source_offset.as_usize()), (to, target_offset.as_usize()), size.as_usize())
    }

    fn read(&mut self, block: Block, each: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        block.pieces().try_for_each(|(offset, length)| {
            self.transfer((block, offset), (self.staging, 0), length)?;
            // SAFETY: the mapping is coherent, holds a piece, and is idle.
            each(unsafe { slice::from_raw_parts(self.mapped, length) })
        })
    }

    fn write(&mut self, block: Block, each: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        block.pieces().try_for_each(|(offset, length)| {
            // SAFETY: as in `read`.
            each(unsafe { slice::from_raw_parts_mut(self.mapped, length) })?;
            self.transfer((self.staging, 0), (block, offset), length)
        })
    }
}

impl Drop for QueueCopier<'_> {
    fn drop(&mut self) {
        // SAFETY: the pool is the copier's own or null, and idle.
        unsafe { self.mover.raw.destroy_command_pool(self.pool, None) };
        self.mover.destroy(self.staging);
    }
}
