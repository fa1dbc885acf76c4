//! The engine's source files depend on each other in one direction only.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A module's path from the crate's root.
type Module = Vec<String>;

/// Each module's code, without its comments and its tests.
fn read_modules(folder: &Path, parent: &Module, modules: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let own: Module =
            parent.iter().cloned().chain((!["lib", "mod"].contains(&name)).then(|| name.into())).collect();
        if path.is_dir() {
            read_modules(&path, &own, modules);
        } else if name != "tests" {
            let source = fs::read_to_string(&path).unwrap();
            let lines = source.lines().take_while(|line| *line != "mod tests {");
            modules
                .insert(own, lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n"));
        }
    }
}

/// The modules that some code names, and a module's own children, whose methods it may call without naming them.
fn dependencies(own: &Module, code: &str, modules: &BTreeMap<Module, String>) -> BTreeSet<Module> {
    let children = modules.keys().filter(|other| other.split_last().is_some_and(|(_, parent)| parent == own));
    let mut found: BTreeSet<Module> = children.cloned().collect();
    for path in code.split(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter)) {
        let mut parts = path.split("::").peekable();
        let mut module = match parts.next() {
            Some("crate") if parts.peek().is_some() => Module::new(),
            Some("super") if parts.peek().is_some() => own[..own.len() - 1].to_vec(),
            _ => continue,
        };
        for part in parts {
            match [&module[..], &[part.into()]].concat() {
                _ if part == "super" => drop(module.pop()),
                child if modules.contains_key(&child) => module = child,
                _ => break,
            }
        }
        found.insert(module);
    }
    found.remove(own);
    found
}

/// The modules that are on a cycle, or depend on one.
fn tangled(modules: &BTreeMap<Module, String>) -> Vec<String> {
    let mut left: BTreeMap<_, _> = modules.iter().map(|(own, code)| (own, dependencies(own, code, modules))).collect();
    while let Some((&leaf, _)) = left.iter().find(|(_, needs)| needs.iter().all(|need| !left.contains_key(need))) {
        left.remove(leaf);
    }
    left.keys().map(|module| module.join("::")).collect()
}

#[test]
fn no_module_is_on_a_cycle() {
    let mut modules = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &Module::new(), &mut modules);
    assert_eq!(tangled(&modules), [""; 0]);

    // A name that is taken from the crate's root would hide where it comes from, so that counts as a cycle too.
    for line in ["use crate::engine::Engine;", "use super::Engine;"] {
        let mut broken = modules.clone();
        *broken.get_mut(&vec!["error".to_owned()]).unwrap() += &format!("\n{line}");
        assert!(tangled(&broken).contains(&"error".into()), "{line}");
    }
}
