//! The encoding of a header's numbers, strings and values, in both directions.

use std::io::{BufReader, Read};

use crate::disk::{Cursor, Shard};
use crate::{Array, Error, Strings, Value};

/// The largest vocabularies take about 20 MiB.
const MAX_HEADER_BYTES: u64 = 256 << 20;
const ARRAY_ID: u32 = 9;

/// Reads a file from its start. Every count is compared with the bytes that are left before it is used.
pub(super) struct Reader<'a> {
    shard: &'a Shard,
    input: BufReader<Cursor<'a>>,
    position: u64,
}

impl<'a> Reader<'a> {
    pub fn new(shard: &'a Shard) -> Self {
        Self { shard, input: BufReader::with_capacity(1 << 16, shard.cursor()), position: 0 }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn damaged(&self, cause: impl Into<String>) -> Error {
        Error::damaged(&self.shard.path, cause)
    }

    pub fn take<T: Wire>(&mut self) -> Result<T, Error> {
        T::read(self)
    }

    /// Reads the number of some items, each of at least `item_bytes`.
    fn count(&mut self, item_bytes: u64) -> Result<usize, Error> {
        let count: u64 = self.take()?;
        self.expect(count.saturating_mul(item_bytes))?;
        Ok(count as usize)
    }

    fn expect(&self, bytes: u64) -> Result<(), Error> {
        let end = self.position.saturating_add(bytes);
        let len = self.shard.len();
        if end > len {
            return Err(self.damaged(format!("the file is cut short: it has {len} bytes, and its header needs {end}")));
        }
        if end > MAX_HEADER_BYTES {
            return Err(self.damaged(format!("its header needs {end} bytes, and the limit is {MAX_HEADER_BYTES}")));
        }
        Ok(())
    }

    fn fill(&mut self, out: &mut [u8]) -> Result<(), Error> {
        self.expect(out.len() as u64)?;
        self.position += out.len() as u64;
        self.input.read_exact(out).map_err(Error::read(&self.shard.path))
    }
}

pub(super) trait Wire: Sized {
    fn read(reader: &mut Reader<'_>) -> Result<Self, Error>;
    fn write(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Wire for $number {
            fn read(reader: &mut Reader<'_>) -> Result<Self, Error> {
                let mut bytes = [0; size_of::<Self>()];
                reader.fill(&mut bytes)?;
                Ok(Self::from_le_bytes(bytes))
            }

            fn write(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}

numbers!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl Wire for bool {
    fn read(reader: &mut Reader<'_>) -> Result<Self, Error> {
        Ok(reader.take::<u8>()? != 0)
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

pub(super) fn write_str(text: &str, out: &mut Vec<u8>) {
    (text.len() as u64).write(out);
    out.extend(text.as_bytes());
}

impl Wire for String {
    fn read(reader: &mut Reader<'_>) -> Result<Self, Error> {
        let start = reader.position;
        let mut bytes = vec![0; reader.count(1)?];
        reader.fill(&mut bytes)?;
        Self::from_utf8(bytes).map_err(|_| reader.damaged(format!("the string at byte {start} is not UTF-8")))
    }

    fn write(&self, out: &mut Vec<u8>) {
        write_str(self, out);
    }
}

impl<T: Wire + Copy> Wire for Vec<T> {
    fn read(reader: &mut Reader<'_>) -> Result<Self, Error> {
        (0..reader.count(size_of::<T>() as u64)?).map(|_| reader.take()).collect()
    }

    fn write(&self, out: &mut Vec<u8>) {
        (self.len() as u64).write(out);
        self.iter().for_each(|item| item.write(out));
    }
}

impl Wire for Strings {
    fn read(reader: &mut Reader<'_>) -> Result<Self, Error> {
        (0..reader.count(size_of::<u64>() as u64)?).map(|_| reader.take::<String>()).collect()
    }

    fn write(&self, out: &mut Vec<u8>) {
        (self.len() as u64).write(out);
        self.iter().for_each(|item| write_str(item, out));
    }
}

/// A value is its type's id and its bytes. A list has a second id, for its items.
macro_rules! values {
    ($($id:literal $variant:ident),*) => {
        impl Wire for Value {
            fn read(reader: &mut Reader<'_>) -> Result<Self, Error> {
                Ok(match reader.take::<u32>()? {
                    $($id => Self::$variant(reader.take()?),)*
                    ARRAY_ID => Self::Array(match reader.take::<u32>()? {
                        $($id => Array::$variant(reader.take()?),)*
                        ARRAY_ID => return Err(Error::layout(&reader.shard.path, "a setting is a list of lists")),
                        id => return Err(reader.damaged(format!("a list has items of the unknown type {id}"))),
                    }),
                    id => return Err(reader.damaged(format!("a setting has the unknown type {id}"))),
                })
            }

            fn write(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(value) => {
                        u32::write(&$id, out);
                        value.write(out);
                    })*
                    $(Self::Array(Array::$variant(items)) => {
                        ARRAY_ID.write(out);
                        u32::write(&$id, out);
                        items.write(out);
                    })*
                }
            }
        }
    };
}

values!(0 U8, 1 I8, 2 U16, 3 I16, 4 U32, 5 I32, 6 F32, 7 Bool, 8 String, 10 U64, 11 I64, 12 F64);
