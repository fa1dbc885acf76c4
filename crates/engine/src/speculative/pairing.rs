//! Tells from headers alone whether a drafter suits a model, as is needed before its download.

use std::path::Path;

use super::draft_model::DraftModel;
use crate::error::Error;
use crate::model::Model;
use crate::options::Options;

impl Model {
    /// Refuses a `drafter` that this model could not take as [`Options::draft_model`] with any amount of memory.
    pub fn check_drafter(&self, drafter: &Path) -> Result<(), Error> {
        DraftModel::choose(self, &Options { draft_model: Some(drafter.into()), ..Options::default() }).map(drop)
    }
}
