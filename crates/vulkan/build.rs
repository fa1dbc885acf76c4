//! Compiles `kernels/*.comp` to SPIR-V, and writes the Rust enums that name the kernels and their settings.

use std::fmt::Write as _;
use std::path::Path;
use std::{env, fs};

use glslang::include::{IncludeHandler, IncludeResult, IncludeType};
use glslang::{Compiler, CompilerOptions, ShaderInput, ShaderSource, ShaderStage, SpirvVersion, Target, VulkanVersion};

/// The builds of each kernel, by the bits of `Shader::code`'s index.
const SWITCHES: [&str; 3] = ["INTEGER_DOT", "ROLLED", "TABLES"];

struct Includes;

impl IncludeHandler for Includes {
    fn include(&mut self, _: IncludeType, name: &str, _: &str, _: usize) -> Option<IncludeResult> {
        Some(IncludeResult { name: name.into(), data: fs::read_to_string(Path::new("kernels").join(name)).ok()? })
    }
}

fn compile(name: &str, defines: &str) -> Vec<u8> {
    // Clippy runs no kernel.
    if cfg!(clippy) {
        return Vec::new();
    }
    let text = fs::read_to_string(format!("kernels/{name}.comp")).unwrap();
    let (version, body) = text.split_once('\n').unwrap();
    let include = "#extension GL_GOOGLE_include_directive : require";
    let source = ShaderSource::from(format!("{version}\n{include}\n{defines}\n#line 2\n{body}"));
    let target = Target::Vulkan { version: VulkanVersion::Vulkan1_2, spirv_version: SpirvVersion::SPIRV1_5 };
    let (options, mut includes) = (CompilerOptions { target, ..Default::default() }, Includes);
    ShaderInput::new(&source, ShaderStage::Compute, &options, None::<&[(&str, Option<&str>)]>, Some(&mut includes))
        .and_then(|input| Compiler::acquire().unwrap().create_shader(input)?.compile())
        .unwrap_or_else(|error| panic!("kernels/{name}.comp: {error}"))
        .into_iter()
        .flat_map(u32::to_le_bytes)
        .collect()
}

fn camel_case(name: &str) -> String {
    name.split('_').map(|word| word[..1].to_uppercase() + &word[1..].to_lowercase()).collect()
}

fn main() {
    println!("cargo::rerun-if-changed=kernels");
    let out = env::var("OUT_DIR").unwrap();
    let files = fs::read_dir("kernels").unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<String> = files.filter_map(|file| file.strip_suffix(".comp").map(String::from)).collect();
    names.sort();

    let (mut variants, mut arms, mut settings) = (String::new(), String::new(), String::new());
    for name in names {
        let (mut distinct, mut builds) = (Vec::new(), String::new());
        for build in 0..1 << SWITCHES.len() {
            let on = SWITCHES.iter().enumerate().filter(|(bit, _)| build >> bit & 1 == 1);
            let code = compile(&name, &on.map(|(_, switch)| format!("#define {switch}\n")).collect::<String>());
            // Most kernels ignore some switches, and equal builds share a file.
            let index = distinct.iter().position(|known| *known == code).unwrap_or(distinct.len());
            fs::write(format!("{out}/{name}{index}.spv"), &code).unwrap();
            write!(builds, r#"&include_bytes!(concat!(env!("OUT_DIR"), "/{name}{index}.spv"))[..],"#).unwrap();
            distinct.push(code);
        }
        write!(variants, "{},", camel_case(&name)).unwrap();
        write!(arms, "Self::{} => [{builds}][build],", camel_case(&name)).unwrap();
    }
    for line in fs::read_to_string("kernels/common.glsl").unwrap().lines() {
        if let Some((id, rest)) = line.strip_prefix("layout(constant_id = ").and_then(|rest| rest.split_once(')')) {
            write!(settings, "{} = {id},", camel_case(rest.split_whitespace().nth(2).unwrap())).unwrap();
        }
    }
    let derive = "#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]";
    let code = format!(
        "{derive} pub enum Shader {{ {variants} }}
        impl Shader {{ fn code(self, build: usize) -> &'static [u8] {{ match self {{ {arms} }} }} }}
        {derive} pub enum Setting {{ {settings} }}"
    );
    fs::write(format!("{out}/shaders.rs"), code).unwrap();
}
