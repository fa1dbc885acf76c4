//! Downloads as the command shows them, with the engine's own checks of a model.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use outcore::{Bytes, FileError, Model, ModelError, Options, Setup};
use outcore_hub::{self as hub, Frontend, Name, Progress, Pulled};

use crate::terminal;

/// Between lines of progress, where there is no terminal to show a bar.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

/// The GGUF file or safetensors folder that `model` stands for. A name that the cache lacks is downloaded.
pub fn locate(model: &Path) -> Result<PathBuf> {
    hub::locate(model, &Console::new(Purpose::Open))
}

/// As [`locate`], for a model that is to run with these options.
pub fn locate_within(model: &Path, options: Options) -> Result<PathBuf> {
    hub::locate(model, &Console::new(Purpose::Run(&options)))
}

/// As [`locate_within`], but a model that has to be downloaded comes with its drafter.
pub fn locate_with_drafter(model: &Path, options: Options) -> Result<PathBuf> {
    hub::locate_with_drafter(model, &Console::new(Purpose::Run(&options)))
}

/// As [`locate`], for what is to draft for `target`.
pub fn locate_drafter(drafter: &Path, target: &Model) -> Result<PathBuf> {
    hub::locate_drafter(drafter, &Console::new(Purpose::Draft(target)))
}

pub fn pull(name: &Name) -> Result<Pulled> {
    hub::pull(name, &Console::new(Purpose::Keep))
}

/// What a download is for, which decides what would be refused.
#[derive(Clone, Copy)]
enum Purpose<'a> {
    /// It may be for another machine, or be a drafter that the user has named.
    Keep,
    Open,
    Run(&'a Options),
    Draft(&'a Model),
}

struct Console<'a> {
    purpose: Purpose<'a>,
    bar: OnceLock<ProgressBar>,
    last_line: Mutex<Option<Instant>>,
}

impl<'a> Console<'a> {
    fn new(purpose: Purpose<'a>) -> Self {
        Self { purpose, bar: OnceLock::new(), last_line: Mutex::new(None) }
    }
}

impl Frontend for Console<'_> {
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
            // The total shrinks if the drafter fails.
            bar.set_length(total);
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
        if let Purpose::Draft(target) = self.purpose {
            return Ok(target.check_drafter(path)?);
        }
        let model = match (Model::open(path), self.purpose) {
            (Err(outcore::Error::Model(ModelError::OnlyDrafts(_))), Purpose::Keep) => return Ok(()),
            (opened, _) => opened?,
        };
        model.tokenizer()?;
        if let Purpose::Run(options) = self.purpose {
            Setup::new(&model, options)?;
        }
        Ok(())
    }

    fn check_drafter(&self, model: &Path, drafter: &Path) -> Result<()> {
        Ok(Model::open(model)?.check_drafter(drafter)?)
    }
}
