//! Writes a model as one GGUF file, with its matrices in a chosen type.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;

use outcore_system::retry_while_busy;
use tempfile::NamedTempFile;

use super::wire::{Wire, write_str};
use super::{ALIGNMENT_KEY, DEFAULT_ALIGNMENT, I32, MAGIC};
use crate::model_file::chunks;
use crate::tensor::is_index_table;
use crate::{BlockType, Error, KeyPatterns, ModelFile, Settings, Tensor, quantize};

/// The types that [`write_quantized`] writes.
pub const QUANTIZE_TYPES: [BlockType; 5] =
    [BlockType::F16, BlockType::Q8_0, BlockType::Q6_K, BlockType::Q4_K, BlockType::Q4_0];
/// `general.file_type` for each of [`QUANTIZE_TYPES`].
const FILE_TYPES: [u32; 5] = [1, 7, 18, 14, 2];
const VERSION: u32 = 3;
const QUANTIZATION_VERSION: u32 = 2;
/// The values that are worth a thread: whole blocks of every type.
const MIN_VALUES_PER_THREAD: usize = 16 << 10;

/// What to do if something already has the name of the file to write, or takes it meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfExists {
    Refuse,
    /// A link is itself replaced, and what it leads to stays.
    Replace,
}

/// Copies `model` to `out` with its matrices as `kind`, and with `extra` added to its settings, in a few MiB of memory.
///
/// Vectors and routers are written as F32. Matrices whose rows are not whole blocks get a finer type with smaller ones,
/// and the result counts those by type. `progress` gets the bytes of tensors written and their total, and may stop the
/// work. `out` appears only once it is whole.
pub fn write_quantized(
    model: &ModelFile,
    extra: &Settings,
    kind: BlockType,
    out: &Path,
    if_exists: IfExists,
    progress: &mut dyn FnMut(u64, u64) -> ControlFlow<()>,
) -> Result<BTreeMap<BlockType, usize>, Error> {
    let settings = settings(model, extra, kind, out)?;
    check_destination(model, out, if_exists)?;
    let tensors: Vec<_> = model.tensors().iter().map(|tensor| (tensor, written_type(tensor, kind))).collect();
    let total = tensors.iter().map(|&(tensor, kind)| written_bytes(tensor, kind) as u64).sum();
    let mut others = BTreeMap::new();
    for &(_, other) in tensors.iter().filter(|&&(tensor, other)| other != kind && !tensor.needs_full_precision()) {
        *others.entry(other).or_default() += 1;
    }
    let threads = thread::available_parallelism().map_or(1, usize::from);

    let mut file = PartialFile::create(out)?;
    let header = header(&settings, &tensors);
    file.write(&header)?;
    file.pad(header.len())?;
    let mut done = 0;
    let mut values = Vec::new();
    let mut bytes = Vec::new();
    for (tensor, kind) in tensors {
        for rows in chunks(tensor, 0..tensor.rows * tensor.stack) {
            bytes.resize(rows.len() * kind.bytes(tensor.columns), 0);
            if kind == tensor.kind {
                model.read_rows(tensor, rows, &mut bytes)?;
            } else {
                values.resize(rows.len() * tensor.columns, 0.0);
                model.read_f32(tensor, rows, &mut values)?;
                check_range(&values, tensor, kind, out)?;
                quantize_on(threads, kind, &values, &mut bytes);
            }
            if is_index_table(&tensor.name) {
                for number in bytes.as_chunks_mut().0 {
                    *number = (f32::from_le_bytes(*number) as i32).to_le_bytes();
                }
            }
            file.write(&bytes)?;
            done += bytes.len() as u64;
            if done < total && progress(done, total).is_break() {
                return Err(Error::Interrupted);
            }
        }
        file.pad(written_bytes(tensor, kind))?;
    }
    // Syncing can take long, so the last chance to stop comes after it.
    file.sync()?;
    if progress(done, total).is_break() {
        return Err(Error::Interrupted);
    }
    file.finish(if_exists).map(|()| others)
}

fn quantize_on(threads: usize, kind: BlockType, values: &[f32], out: &mut [u8]) {
    // Only the types whose scales are searched for are slower than a disk.
    if !matches!(kind, BlockType::Q4_K | BlockType::Q6_K) {
        return quantize(kind, values, out);
    }
    let share = values.len().div_ceil(threads).next_multiple_of(MIN_VALUES_PER_THREAD);
    let shares = Mutex::new(values.chunks(share).zip(out.chunks_mut(kind.bytes(share))));
    let next = || shares.lock().unwrap().next();
    let work = || std::iter::from_fn(next).for_each(|(values, out)| quantize(kind, values, out));
    thread::scope(|scope| {
        // A thread that the system refuses leaves its share to the others.
        (1..values.len().div_ceil(share)).for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, work));
        work();
    });
}

fn settings(model: &ModelFile, extra: &Settings, kind: BlockType, out: &Path) -> Result<Settings, Error> {
    let Some(index) = QUANTIZE_TYPES.iter().position(|&known| known == kind) else {
        let known = QUANTIZE_TYPES.map(|kind| kind.to_string()).join(", ");
        return Err(Error::refused(out, format!("outcore does not write {kind}"), format!("choose among {known}")));
    };
    let mut settings = model.settings().clone();
    for (key, value) in extra.iter() {
        settings.insert(key, value.clone());
    }
    // These keys describe how the input was made, and are not true of the output.
    settings.remove_prefix(ALIGNMENT_KEY);
    settings.remove_prefix("quantize.");
    settings.insert("general.file_type", FILE_TYPES[index]);
    settings.insert("general.quantization_version", QUANTIZATION_VERSION);
    Ok(settings)
}

fn check_destination(model: &ModelFile, out: &Path, if_exists: IfExists) -> Result<(), Error> {
    if let Ok(existing) = out.canonicalize() {
        let mut inputs: Vec<PathBuf> = model.paths().map(Path::to_owned).collect();
        if let Some(folder) = model.folder() {
            let files = fs::read_dir(folder).map_err(Error::read(folder))?.flatten().map(|entry| entry.path());
            inputs.extend(files.filter(|path| KeyPatterns("*.json *.jinja *.model").matches(&path.to_string_lossy())));
        }
        if inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == existing)) {
            let cause = "this file is part of the model that is being read";
            return Err(Error::refused(out, cause, "write to another name"));
        }
        if !existing.is_file() {
            let way_out = "name the file to write, such as model.gguf";
            return Err(Error::refused(out, "this is not a regular file", way_out));
        }
    }
    // A link that leads nowhere counts too.
    if if_exists == IfExists::Refuse && out.symlink_metadata().is_ok() {
        return Err(exists(out));
    }
    Ok(())
}

fn exists(out: &Path) -> Error {
    Error::refused(out, "this file already exists", "write to another name, or give --force to replace it")
}

/// F16, as a value or as a block's scale, would turn larger values into infinities without a word.
fn check_range(values: &[f32], tensor: &Tensor, kind: BlockType, out: &Path) -> Result<(), Error> {
    let limit = if kind == BlockType::F32 { f32::MAX } else { half::f16::MAX.to_f32() };
    match values.iter().find(|value| value.is_nan() || value.abs() > limit) {
        None => Ok(()),
        Some(value) => Err(Error::refused(
            out,
            format!("the tensor {} holds the value {value}, which cannot be written as {kind}", tensor.name),
            "check that the model is not damaged, or run it as it is",
        )),
    }
}

fn written_type(tensor: &Tensor, wanted: BlockType) -> BlockType {
    if tensor.needs_full_precision() {
        return BlockType::F32;
    }
    let smaller = match wanted {
        BlockType::Q4_K => BlockType::Q5_0,
        _ => BlockType::Q8_0,
    };
    [wanted, smaller].into_iter().find(|kind| tensor.columns.is_multiple_of(kind.block().0)).unwrap_or(BlockType::F16)
}

fn written_bytes(tensor: &Tensor, kind: BlockType) -> usize {
    kind.bytes(tensor.columns) * tensor.rows * tensor.stack
}

fn header(settings: &Settings, tensors: &[(&Tensor, BlockType)]) -> Vec<u8> {
    let mut out = MAGIC.to_vec();
    VERSION.write(&mut out);
    (tensors.len() as u64).write(&mut out);
    (settings.iter().len() as u64).write(&mut out);
    for (key, value) in settings.iter() {
        write_str(key, &mut out);
        value.write(&mut out);
    }
    let mut offset = 0;
    for &(tensor, kind) in tensors {
        let dimensions = [tensor.columns, tensor.rows, tensor.stack];
        let rank = dimensions.iter().rposition(|&size| size > 1).map_or(1, |last| last + 1);
        tensor.name.write(&mut out);
        (rank as u32).write(&mut out);
        dimensions[..rank].iter().for_each(|&size| (size as u64).write(&mut out));
        (if is_index_table(&tensor.name) { I32 } else { kind as u32 }).write(&mut out);
        (offset as u64).write(&mut out);
        offset += written_bytes(tensor, kind).next_multiple_of(DEFAULT_ALIGNMENT);
    }
    out
}

/// A file beside its destination, which takes that name when it is finished and is removed otherwise.
struct PartialFile<'a> {
    file: NamedTempFile,
    destination: &'a Path,
}

impl<'a> PartialFile<'a> {
    fn create(destination: &'a Path) -> Result<Self, Error> {
        // Opened here, so that it has the permissions of any new file, and not those of a temporary one.
        let file = tempfile::Builder::new()
            .prefix("outcore-")
            .suffix(".partial")
            .make_in(destination.parent().unwrap_or(destination), |path| fs::File::create_new(path));
        Ok(Self { file: file.map_err(Error::write(destination))?, destination })
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.file.write_all(bytes).map_err(Error::write(self.destination))
    }

    /// Fills up a section of `written` bytes to the alignment.
    fn pad(&mut self, written: usize) -> Result<(), Error> {
        self.write(&[0; DEFAULT_ALIGNMENT][..written.next_multiple_of(DEFAULT_ALIGNMENT) - written])
    }

    fn sync(&self) -> Result<(), Error> {
        self.file.as_file().sync_all().map_err(Error::write(self.destination))
    }

    fn finish(mut self, if_exists: IfExists) -> Result<(), Error> {
        let renamed = match if_exists {
            IfExists::Refuse => self.file.persist_noclobber(self.destination).map(drop).map_err(io::Error::from),
            // On Windows, this also replaces a model that is loaded, and `persist` would not.
            IfExists::Replace => {
                retry_while_busy(|| fs::rename(&self.file, self.destination)).map(|()| self.file.disable_cleanup(true))
            }
        };
        renamed.map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => exists(self.destination),
            _ => Error::write(self.destination)(error),
        })
    }
}
