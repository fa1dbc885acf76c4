//! What both sets of tests share.

// Each set uses only some of it.
#![allow(dead_code)]

pub mod chat;
pub mod conversations;
pub mod fixture;
pub mod notations;
pub mod reading;
