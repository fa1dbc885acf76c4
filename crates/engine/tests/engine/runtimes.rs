//! Several models under one budget of RAM.

use outcore::{Bytes, Options, Runtime, Setup, Tier};

use crate::common::runtimes::{Pair, digest, most_of_the_slack};
use crate::fixtures::*;

#[test]
fn two_models_share_one_budget_and_each_has_its_lone_digest() {
    let pair = Pair::new(["llama", "qwen35moe"].map(|name| open(&tiny(name))), cpu(), Tier::Ram);
    let empty = pair.runtime.reserved();
    let [mut first, mut second] = pair.run_side_by_side(Tier::Ram);

    let awake = pair.runtime.reserved();
    first.sleep().unwrap();
    assert!(pair.runtime.reserved().ram < awake.ram);
    assert_eq!(digest(&mut first), pair.digests[0]);
    assert_eq!(pair.runtime.reserved(), awake);

    drop(first);
    assert_eq!([digest(&mut pair.load(0).unwrap()), digest(&mut second)], pair.digests);
    drop(second);
    assert_eq!(pair.runtime.reserved(), empty);
}

#[test]
fn a_models_own_budget_limits_its_share() {
    let model = open(&tiny("qwen35moe"));
    let options = Options { context: Some(128), ubatch: Some(32), ..cpu() };
    let runtime = Runtime::new(&options).unwrap();
    let process = runtime.reserved().ram;
    let share_with = |ram| {
        let setup = Setup::with_runtime(&runtime, &model, &Options { ram, ..options.clone() }).unwrap();
        (runtime.reserved().ram - process, setup.plan().on_disk)
    };
    let (whole, on_disk) = share_with(None);
    assert_eq!(on_disk, Bytes::ZERO);
    let limit = whole - most_of_the_slack(planned(&model, &options).unwrap().plan(), Tier::Ram);
    let (limited, on_disk) = share_with(Some(limit));
    assert!(limited <= limit && on_disk > Bytes::ZERO, "{limited} of {limit}, and {on_disk} on disk");
}
