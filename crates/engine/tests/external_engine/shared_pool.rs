//! Requests that share one pool, and together need several times its size.

use outcore::{Draft, Engine, Options, Request, SequenceId, Stop};
use outcore_ops::Random;
use tempfile::TempDir;

use crate::fixtures::*;

const CONTEXT: usize = 480;
const CLIENTS: usize = 6;

/// Every second one starts as the one before does, and the last runs until the context is full.
fn requests() -> Vec<Request> {
    let mut random = Random(1);
    let request = |client: usize| {
        let prompt = [seeded(client as u64 / 2, 40), seeded(10 + client as u64, 1 + random.below(100))].concat();
        Request { max_tokens: (client + 1 < CLIENTS).then_some(330), ..greedy(&prompt, 0) }
    };
    (0..CLIENTS).map(request).collect()
}

/// Steps until one has ended. Returns how many times an answer stood still after it had begun.
fn count_waits(engine: &mut Engine, ids: &[SequenceId]) -> usize {
    let mut waits = 0;
    loop {
        let lengths =
            |engine: &Engine| ids.iter().map(|&id| engine.answer(id).unwrap().tokens.len()).collect::<Vec<_>>();
        let before = lengths(engine);
        engine.step().unwrap();
        let stood_still =
            |(index, after): (usize, usize)| after > 0 && after == before[index] && engine.is_running(ids[index]);
        waits += lengths(engine).into_iter().enumerate().filter(|&it| stood_still(it)).count();
        if ids.iter().any(|&id| !engine.is_running(id)) {
            break;
        }
    }
    waits
}

#[test]
fn clients_that_need_several_pools_all_finish_with_their_lone_answers() {
    for (name, has_disk, draft) in [
        ("qwen3", false, Draft::Off),
        ("qwen3", true, Draft::Auto),
        ("qwen35", false, Draft::Auto),
        ("qwen35", true, Draft::Off),
        ("gemma3", true, Draft::Off),
    ] {
        let model = open(&tiny(name));
        let folder = TempDir::new().unwrap();
        let mut lone = load(&model, &Options { context: Some(CONTEXT), ..cpu() });
        let expected: Vec<_> = requests().into_iter().map(|request| answer(&mut lone, request)).collect();
        assert_eq!(expected[CLIENTS - 1].stop, Stop::ContextFull);

        // There is room for two requests to start, and not for both to finish.
        let pages = Some(CONTEXT * 3 / 2 / 16 + 2 * lone.plan().state_pages);
        let base = if has_disk { on_disk(folder.path()) } else { cpu() };
        let options = Options { context: Some(CONTEXT), parallel: CLIENTS, shared_pool: true, pages, draft, ..base };
        let mut engine = load(&model, &options);
        let mut running = Vec::new();
        for (request, expected) in requests().into_iter().zip(&expected) {
            let id = engine.sequence().unwrap();
            engine.submit(id, request).unwrap();
            running.push((id, expected));
        }
        let mut waits = 0;
        let mut unreleased = Vec::new();
        while !running.is_empty() {
            waits += count_waits(&mut engine, &running.iter().map(|it| it.0).collect::<Vec<_>>());
            for (id, expected) in running.extract_if(.., |it| !engine.is_running(it.0)).collect::<Vec<_>>() {
                let found = engine.finish(id).unwrap();
                assert_eq!((&found.logits_digest, found.stop), (&expected.logits_digest, expected.stop), "{name}");
                assert!(found.cached_tokens <= 48, "what it finds after waiting is its own work");
                // A server releases at once, and a program that uses the library may not.
                if has_disk { engine.release(id) } else { unreleased.push(id) }
            }
        }
        unreleased.into_iter().for_each(|id| engine.release(id));
        assert!(waits > 0, "{name}");
        assert_eq!(engine.pages().free, engine.pages().total);
    }
}
