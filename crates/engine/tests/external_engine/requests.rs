//! Requests on lavapipe and on a real model.

use outcore::{Bytes, Device, Notice, Options};

use crate::fixtures::*;

#[test]
fn the_context_is_the_models_own_or_a_notice_says_why_not() {
    let model = open(&real(SMOLLM2));
    let outcome = |options| {
        let mut setup = planned(&model, &options).unwrap();
        (setup.plan().clone(), setup.take_notices())
    };
    let (roomy, notices) = outcome(cpu());
    assert_eq!((roomy.context, roomy.ubatch, notices), (8192, 512, vec![]));
    let (tight, notices) = outcome(Options { ram: Some(roomy.bytes.ram - Bytes::mib(10)), ..cpu() });
    assert!((7000..8192).contains(&tight.context));
    assert_eq!(notices, [Notice::ContextShortened { context: tight.context, own: 8192 }]);
    let beyond = Notice::ContextBeyondModel { context: 9000, own: 8192 };
    assert_eq!(outcome(Options { context: Some(9000), ..cpu() }).1, [beyond]);
}

#[test]
fn steps_in_slices_give_the_same_bits_on_lavapipe_and_with_a_drafter() {
    let (model, request) = (open(&tiny("llama")), greedy(&tiny_prompt("llama")[..20], 5));
    let expected = answer(&mut load(&model, &cpu()), request.clone());
    let portable = Options { numerics: outcore::Numerics::Portable, ..lavapipe() };
    let slices = [portable, cpu(), Options { draft: outcore::Draft::Copy, draft_min: 2, ..cpu() }].map(|options| {
        let mut engine = load(&model, &options);
        let id = engine.sequence().unwrap();
        engine.submit(id, request.clone()).unwrap();
        let (mut stepper, mut slices) = (outcore::Stepper::new(engine), 0);
        while stepper.engine().map_or(true, |engine| engine.is_running(id)) {
            assert_ne!(stepper.run(1).unwrap(), outcore::StepState::Working);
            slices += 1;
        }
        assert_eq!(stepper.engine().unwrap().finish(id).unwrap().logits_digest, expected.logits_digest);
        slices
    });
    assert!(slices[0] == slices[1] && slices[0] >= 3 * 5, "{slices:?}");
}

#[test]
fn a_bad_choice_of_gpu_is_refused_before_the_load() {
    let model = open(&tiny("qwen3"));
    assert_refused(planned(&model, &Options { vram: Some(Bytes::ZERO), ..lavapipe() }), "(--vram) is 0 B");
    assert_refused(planned(&model, &Options { device: Device::Vulkan(99), ..cpu() }), "vulkan:99");
}
