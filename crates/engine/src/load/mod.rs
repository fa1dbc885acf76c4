//! From a model's files to a plan, and from the files to the plan's slabs.

pub(crate) mod packing;
mod plan_inputs;
mod reader;

pub(crate) use self::plan_inputs::{
    ModelPlan, PlanInputs, Planner, Promise, USUAL_RATES, has_portable_bits, tokenizer_bytes,
};
pub(crate) use self::reader::{Extent, WeightReader};
