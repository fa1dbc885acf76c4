//! How a paste reaches a program.

/// Whether a terminal can mark where a paste starts and ends.
pub const HAS_BRACKETED_PASTE: bool = true;

/// Whether the key that was just read is within a paste that has no marks. On Linux, the marks tell that.
pub fn unbracketed_paste_goes_on() -> bool {
    false
}
