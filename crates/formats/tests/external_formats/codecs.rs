use outcore_formats::{BlockType, ModelFile, dequantize, quantize};

use crate::{bytes, sample, values};

#[test]
fn random_blocks_of_every_type_decode_to_the_packages_bits() {
    let file = ModelFile::open(&sample("codecs.gguf")).unwrap();
    // The other types come only from safetensors, and are checked against their makers' decoders.
    for kind in BlockType::ALL.into_iter().filter(|&kind| kind < BlockType::Q4_BF16) {
        assert_eq!(file.tensor(&format!("blocks.{kind}")).unwrap().kind, kind);
        let (ours, theirs) = (values(&file, &format!("blocks.{kind}")), values(&file, &format!("decoded.{kind}")));
        assert_eq!(ours.len(), theirs.len());
        let differs = |(a, b): (&f32, &f32)| a.to_bits() != b.to_bits() && !(a.is_nan() && b.is_nan());
        assert_eq!(ours.iter().zip(&theirs).position(differs), None, "{kind}");
    }
}

#[test]
fn awkward_values_encode_to_the_packages_bytes() {
    let file = ModelFile::open(&sample("codecs.gguf")).unwrap();
    let values = values(&file, "values");
    for kind in [BlockType::F16, BlockType::BF16, BlockType::Q8_0, BlockType::Q5_0, BlockType::Q4_0] {
        let theirs = bytes(&file, file.tensor(&format!("encoded.{kind}")).unwrap());
        let mut ours = vec![0; theirs.len()];
        quantize(kind, &values, &mut ours);
        assert_eq!(ours.iter().zip(&theirs).position(|(a, b)| a != b), None, "{kind}");
    }
}

#[test]
fn searched_types_stay_within_a_step_of_awkward_values() {
    let mut values = values(&ModelFile::open(&sample("codecs.gguf")).unwrap(), "values");
    // Runs that are constant, all positive, all negative, and at F16's limits.
    let rows: [fn(f32) -> f32; 5] = [|_| 3.0, |_| -3.0, |i| 100.0 + i, |i| -100.0 - i, |i| 65504.0 * (i % 3.0 - 1.0)];
    values.extend(rows.into_iter().flat_map(|row| (0..256).map(move |i| row(i as f32))));
    for (kind, steps) in [(BlockType::Q4_K, 15.0), (BlockType::Q6_K, 63.0)] {
        let (mut bytes, mut back) = (vec![0xff; kind.bytes(values.len())], vec![0.0; values.len()]);
        quantize(kind, &values, &mut bytes);
        dequantize(kind, &bytes, &mut back);
        for (row, (values, back)) in values.chunks(256).zip(back.chunks(256)).enumerate() {
            // No step is finer than the least F16.
            let step = 2.0 * values.iter().fold(0.0, |most, value| value.abs().max(most)) / steps + 2_f32.powi(-24);
            assert!(values.iter().zip(back).all(|(value, back)| (value - back).abs() <= step), "{kind}, row {row}");
        }
    }
}
