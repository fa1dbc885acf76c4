use outcore_formats::{BlockType, ModelFile, quantize};

use crate::{bytes, sample, values};

#[test]
fn random_blocks_of_every_type_decode_to_the_packages_bits() {
    let file = ModelFile::open(&sample("codecs.gguf")).unwrap();
    for kind in BlockType::ALL {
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
    for kind in [BlockType::F16, BlockType::BF16, BlockType::Q8_0, BlockType::Q4_0] {
        let theirs = bytes(&file, file.tensor(&format!("encoded.{kind}")).unwrap());
        let mut ours = vec![0; theirs.len()];
        quantize(kind, &values, &mut ours);
        assert_eq!(ours.iter().zip(&theirs).position(|(a, b)| a != b), None, "{kind}");
    }
}
