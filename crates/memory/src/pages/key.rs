//! The keys of the prefix tree: hashes that stand for all tokens up to the end of a page.

/// Names the bits of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub [u8; 32]);

impl Key {
    pub const MARK: [u8; 4] = [0; 4];

    /// `identity` must differ whenever the same tokens could give other bits.
    pub fn root(identity: &[u8]) -> Self {
        Self(blake3::derive_key("outcore prefix tree 1", identity))
    }

    /// Another root, which shares no page with this one. Each `purpose` and `secret` give their own.
    pub fn narrowed(&self, purpose: &str, secret: &[u8]) -> Self {
        let parts = [&self.0[..], purpose.as_bytes(), &[0], secret];
        Self(blake3::derive_key("outcore narrowed prefix tree 1", &parts.concat()))
    }

    /// The key of the next page, which holds `ids`.
    pub fn child(&self, ids: &[u32]) -> Self {
        let bytes: Vec<u8> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        Self(blake3::keyed_hash(&self.0, &bytes).into())
    }

    /// The key of one of the pages of a checkpoint that follows these tokens. It starts with [`Self::MARK`].
    pub fn of_checkpoint(&self, index: usize) -> Self {
        // No list of ids has an odd number of bytes.
        let mut key: [u8; 32] = blake3::keyed_hash(&self.0, &[&(index as u64).to_le_bytes()[..], &[0]].concat()).into();
        key[..Self::MARK.len()].copy_from_slice(&Self::MARK);
        Self(key)
    }
}
