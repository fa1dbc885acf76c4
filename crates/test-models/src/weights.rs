//! A safetensors file of seeded weights, of sizes at which every part of a model shows in its output.

use std::fs;
use std::path::Path;

use half::{bf16, f16};
use serde_json::{Map, Value, json};

#[derive(Clone, Copy)]
pub enum Stored {
    F16,
    BF16,
}

pub struct Weights {
    stored: Stored,
    /// The state of a linear congruential generator, whose high bits are the noise.
    state: u64,
    header: Map<String, Value>,
    data: Vec<u8>,
}

impl Weights {
    pub fn new(stored: Stored, seed: u64) -> Self {
        Self { stored, state: seed, header: Map::new(), data: Vec::new() }
    }

    fn bits(&mut self) -> u16 {
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.state >> 48) as u16
    }

    /// Uniform, with a mean of 0 and a variance of 1.
    fn noise(&mut self) -> f32 {
        (f32::from(self.bits()) / 32768.0 - 1.0) * 1.732
    }

    fn add(&mut self, name: &str, dtype: &str, shape: &[usize], bytes: &[u8]) {
        let offsets = [self.data.len(), self.data.len() + bytes.len()];
        self.header.insert(name.into(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        self.data.extend_from_slice(bytes);
    }

    /// A tensor whose values are a function of noise.
    pub fn tensor(&mut self, name: &str, shape: &[usize], value: impl Fn(f32) -> f32) {
        let (dtype, encode): (_, fn(f32) -> [u8; 2]) = match self.stored {
            Stored::F16 => ("F16", |value| f16::from_f32_const(value).to_le_bytes()),
            Stored::BF16 => ("BF16", |value| bf16::from_f32(value).to_le_bytes()),
        };
        let values: Vec<[u8; 2]> = (0..shape.iter().product::<usize>()).map(|_| encode(value(self.noise()))).collect();
        self.add(name, dtype, shape, values.as_flattened());
    }

    pub fn vector(&mut self, name: &str, length: usize, centre: f32, spread: f32) {
        self.tensor(name, &[length], |noise| centre + spread * noise);
    }

    /// A matrix, or a stack of them, whose outputs are `gain` times the size of its inputs.
    pub fn matrix(&mut self, name: &str, shape: &[usize], gain: f32) {
        let scale = gain / (shape[shape.len() - 1] as f32).sqrt();
        self.tensor(name, shape, |noise| scale * noise);
    }

    /// A stack of matrices in MXFP4, whose blocks have a scale of 2 to the power of `exponent`, or twice that.
    pub fn mxfp4(&mut self, name: &str, [stack, rows, columns]: [usize; 3], exponent: i8) {
        let blocks = stack * rows * columns / 32;
        let codes: Vec<u8> = (0..blocks * 16).map(|_| self.bits() as u8).collect();
        let scales: Vec<u8> =
            (0..blocks).map(|_| 127_u8.wrapping_add_signed(exponent) + self.bits() as u8 % 2).collect();
        self.add(&format!("{name}_blocks"), "U8", &[stack, rows, columns / 32, 16], &codes);
        self.add(&format!("{name}_scales"), "U8", &[stack, rows, columns / 32], &scales);
    }

    pub fn write(self, path: &Path) {
        let header = Value::Object(self.header).to_string();
        let header = format!("{header:width$}", width = header.len().next_multiple_of(8));
        fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &self.data].concat()).unwrap();
    }
}
