//! The operations of outcore, their layouts, and the scalar code that defines each result.
