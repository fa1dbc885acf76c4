//! Downloads as the command shows them, with the engine's own checks of a model.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use outcore::{Bytes, FileError, Model, Options, Setup};
use outcore_hub::{self as hub, Frontend, Name, Progress, Pulled};

use crate::terminal;

/// Between lines of progress, where there is no terminal to show a bar.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

/// The GGUF file or safetensors folder that `model` stands for. A name that the cache lacks is downloaded.
pub fn locate(model: &Path) -> Result<PathBuf> {
    hub::locate(model, &Console::default())
}

/// As [`locate`], for a model that is to run with these options.
pub fn locate_within(model: &Path, options: Options) -> Result<PathBuf> {
    hub::locate(model, &Console { options: Some(options), ..Console::default() })
}

pub fn pull(name: &Name) -> Result<Pulled> {
    hub::pull(name, &Console::default())
}

#[derive(Default)]
struct Console {
    /// Set if the model is to run here. `pull` may be fetching it for another machine.
    options: Option<Options>,
    bar: OnceLock<ProgressBar>,
    last_line: Mutex<Option<Instant>>,
}

impl Frontend for Console {
    fn note(&self, text: &str) {
        match self.bar.get() {
            Some(bar) => bar.suspend(|| terminal::notices([text])),
            None => terminal::notices([text]),
        }
    }

    fn progress(&self, &Progress { file, done, total }: &Progress) {
        let file = file.escape_debug().to_string();
        if !hub::wants_progress() {
            return;
        }
        if io::stderr().is_terminal() {
            let bar = self.bar.get_or_init(|| terminal::download_bar(total));
            bar.set_message(file);
            return bar.set_position(done);
        }
        let mut last_line = self.last_line.lock().unwrap();
        if last_line.is_none_or(|last| last.elapsed() >= LINE_INTERVAL) {
            terminal::note(format_args!("Downloading: {} of {}, now {file}", Bytes(done), Bytes(total)));
            *last_line = Some(Instant::now());
        }
    }

    fn check_config(&self, folder: &Path) -> Result<()> {
        // The config is read first. If it passes, the folder is refused for its lack of weights, which does not count.
        let is_of_config = |error: &outcore::Error| matches!(error, outcore::Error::File(FileError::Refused { path, .. }) if path.ends_with("config.json"));
        Model::open(folder).err().filter(is_of_config).map_or(Ok(()), |error| Err(error.into()))
    }

    fn check_model(&self, path: &Path) -> Result<()> {
        let model = Model::open(path)?;
        model.tokenizer()?;
        self.options.as_ref().map(|options| Setup::new(&model, options)).transpose()?;
        Ok(())
    }
}
