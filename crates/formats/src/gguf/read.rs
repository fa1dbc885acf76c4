//! A model in one GGUF file, or in shards named `NAME-00001-of-00003.gguf`.

use std::path::{Path, PathBuf};

use super::{factors, fused, header, ollama};
use crate::disk::Shard;
use crate::model_file::Contents;
use crate::{Error, Settings, latent};

pub(crate) fn open(path: &Path) -> Result<Contents, Error> {
    let first = Shard::open(path)?;
    let (mut settings, mut tensors) = header::read(&first, 0)?;
    let ShardPosition { index, count } = position(&settings)?;
    if index != 0 {
        let first = sibling(path, index, count, 0).unwrap_or_else(|| "the first shard".into());
        let cause = format!("this is shard {} of {count}", index.saturating_add(1));
        return Err(Error::refused(path, cause, format!("name {} instead", first.display())));
    }

    let mut shards = vec![first];
    for index in 1..count {
        let path = sibling(path, 0, count, index).ok_or_else(|| {
            let cause = format!("this is the first of {count} shards, but its name does not lead to the others");
            Error::refused(
                path,
                cause,
                format!("give the shards their names back: this one's ends in {}", suffix(0, count)),
            )
        })?;
        let shard = Shard::open_part(&path)?;
        let (own_settings, own_tensors) = header::read(&shard, index)?;
        if position(&own_settings)? != (ShardPosition { index, count }) {
            return Err(Error::damaged(
                &path,
                format!("its header does not say that it is shard {} of {count}", index + 1),
            ));
        }
        tensors.extend(own_tensors);
        shards.push(shard);
    }
    if let Some(expected) = settings.count("split.tensors.count")?.filter(|&expected| expected != tensors.len()) {
        return Err(Error::damaged(
            path,
            format!("the shards should hold {expected} tensors, and hold {}", tensors.len()),
        ));
    }
    // The view is of one model, however it is stored.
    settings.remove_prefix("split.");
    factors::absorb(&mut tensors);
    ollama::translate(&mut settings, &mut tensors)?;
    latent::translate_early(&mut settings, &mut tensors)?;
    let tensors = fused::separate(&settings, tensors)?;
    Ok(Contents { shards, settings, tensors })
}

/// A file's index among the shards, and their number. Merged files keep the keys, with a count of 0.
#[derive(PartialEq)]
struct ShardPosition {
    index: usize,
    count: usize,
}

fn position(settings: &Settings) -> Result<ShardPosition, Error> {
    Ok(ShardPosition {
        index: settings.count("split.no")?.unwrap_or(0),
        count: settings.count("split.count")?.unwrap_or(1),
    })
}

fn suffix(index: usize, count: usize) -> String {
    format!("-{:05}-of-{count:05}.gguf", index.saturating_add(1))
}

/// The path of shard `wanted`, from that of shard `index`.
fn sibling(path: &Path, index: usize, count: usize, wanted: usize) -> Option<PathBuf> {
    let stem = path.file_name()?.to_str()?.strip_suffix(&suffix(index, count))?;
    Some(path.with_file_name(format!("{stem}{}", suffix(wanted, count))))
}
