//! Commands that need a Vulkan driver.

use crate::common::*;

#[test]
fn a_device_that_is_not_there_is_named() {
    assert_fails(&mut outcore(qwen3().as_ref(), &["plan", qwen3(), "--device", "vulkan:9"]), 1, "vulkan:9");
}

#[test]
fn doctor_works_with_a_driver_and_without() {
    let args = ["doctor", "--json", "--gpu-features", "half-conversion"];
    let found = json(with_input(&mut outcore(qwen3().as_ref(), &args), ""));
    assert_eq!(found["cpu"]["health"]["works"], true);
    assert_eq!(found["gpus"][0]["kind"], "software", "{found}");
    assert_eq!(found["gpus"][0]["health"]["works"], true, "{found}");
    assert_eq!(found["auto"], "cpu");
    assert_eq!(found["version"], env!("CARGO_PKG_VERSION"));
    assert!(found["driver_variables"].as_array().unwrap().contains(&"VK_DRIVER_FILES".into()), "{found}");
    let driver = std::env::var("VK_DRIVER_FILES").unwrap();
    assert!(!found.to_string().contains(&driver) && !found.to_string().contains("\"/"), "it has a path: {found}");

    let output = with_input(outcore(qwen3().as_ref(), &["doctor"]).env("VK_DRIVER_FILES", "absent.json"), "");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.contains("auto picks cpu") && text.contains("Vulkan driver"), "{text}");
}
