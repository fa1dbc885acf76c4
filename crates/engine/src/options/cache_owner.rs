//! Whose pages an engine may find on disk. `cached_tokens` confirms a guess at a prompt, so whoever can send requests
//! must find only the prompts of those who are trusted alike.

use std::fmt;

use outcore_memory::Key;

/// The name of an owner's folder confirms a guess at its API key, so each guess is made to cost this many hashes.
const STRETCH: usize = 1 << 18;

/// Engines share the cache on disk only if their owners are equal. The default is the local user.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct CacheOwner(Kind);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Kind {
    #[default]
    Local,
    OpenServer,
    /// With a hash of the key.
    KeyedServer([u8; 32]),
}

impl CacheOwner {
    /// The owner of the servers that have this API key, or of those that have none.
    pub fn server(api_key: Option<&str>) -> Self {
        let hashed = api_key.map(|key| blake3::derive_key("outcore cache owner 1", key.as_bytes()));
        Self(hashed.map_or(Kind::OpenServer, Kind::KeyedServer))
    }

    /// Where this owner's keys start, for a model whose local user's start at `local`.
    pub(crate) fn root(self, local: Key) -> Key {
        match self.0 {
            Kind::Local => local,
            Kind::OpenServer => local.narrowed("server", &[]),
            Kind::KeyedServer(key) => {
                let rehash = |hash: [u8; 32], _| blake3::keyed_hash(&local.0, &hash).into();
                local.narrowed("server", &(0..STRETCH).fold(key, rehash))
            }
        }
    }

    /// For people. The local user has none.
    pub(crate) fn label(self) -> Option<&'static str> {
        match self.0 {
            Kind::Local => None,
            Kind::OpenServer => Some("servers with no key"),
            Kind::KeyedServer(_) => Some("servers with one key"),
        }
    }
}

/// It shows nothing of the key.
impl fmt::Debug for CacheOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.label().unwrap_or("the local user"))
    }
}
