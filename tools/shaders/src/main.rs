//! `cargo shaders` compiles `crates/vulkan/kernels/*.comp` into `crates/vulkan/spirv`, and writes the Rust enums that
//! name the kernels and their settings. `cargo shaders --check` changes nothing, and fails if that folder is out of date.

#[path = "../../../crates/vulkan/src/dispatch/source_hash.rs"]
mod source_hash;

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs, io, thread};

use glslang::include::{IncludeHandler, IncludeResult, IncludeType};
use glslang::{Compiler, CompilerOptions, ShaderInput, ShaderSource, ShaderStage, SpirvVersion, Target, VulkanVersion};

/// The builds of each kernel, by the bits of `Shader::code`'s index.
const SWITCHES: [&str; 3] = ["INTEGER_DOT", "ROLLED", "TABLES"];
const DERIVE: &str = "#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]";

/// The contents of a folder, by the files' names.
type Files = BTreeMap<String, Vec<u8>>;

fn vulkan_crate() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../crates/vulkan")
}

fn read_folder(folder: &Path) -> io::Result<Files> {
    let read = |entry: io::Result<fs::DirEntry>| {
        let entry = entry?;
        Ok((entry.file_name().display().to_string(), fs::read(entry.path())?))
    };
    fs::read_dir(folder)?.map(read).collect()
}

struct Sources(Files);

impl Sources {
    fn text(&self, name: &str) -> Option<String> {
        self.0.get(name).map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }

    fn compile(&self, kernel: &str, build: usize) -> Result<Vec<u8>, String> {
        let text = self.text(&format!("{kernel}.comp")).expect("the kernel was listed");
        let (version, body) = text.split_once('\n').unwrap_or_default();
        let switches = SWITCHES.iter().enumerate().filter(|(bit, _)| build >> bit & 1 == 1);
        let defines: String = switches.map(|(_, switch)| format!("#define {switch}\n")).collect();
        let include = "#extension GL_GOOGLE_include_directive : require";
        let source = ShaderSource::from(format!("{version}\n{include}\n{defines}\n#line 2\n{body}"));
        let target = Target::Vulkan { version: VulkanVersion::Vulkan1_2, spirv_version: SpirvVersion::SPIRV1_5 };
        let options = CompilerOptions { target, ..Default::default() };
        let no_macros = None::<&[(&str, Option<&str>)]>;
        let words = ShaderInput::new(&source, ShaderStage::Compute, &options, no_macros, Some(&mut Includes(self)))
            .and_then(|input| Compiler::acquire().expect("glslang starts").create_shader(input)?.compile())
            .map_err(|error| format!("kernels/{kernel}.comp: {error}"))?;
        Ok(words.into_iter().flat_map(u32::to_le_bytes).collect())
    }

    /// The specialization constants that `common.glsl` declares, as variants of an enum.
    fn settings(&self) -> String {
        let variant = |line: &str| {
            let (id, declaration) = line.strip_prefix("layout(constant_id = ")?.split_once(')')?;
            Some(format!("    {} = {id},\n", camel_case(declaration.split_whitespace().nth(2)?)))
        };
        self.text("common.glsl").unwrap_or_default().lines().filter_map(variant).collect()
    }
}

struct Includes<'a>(&'a Sources);

impl IncludeHandler for Includes<'_> {
    fn include(&mut self, _: IncludeType, name: &str, _: &str, _: usize) -> Option<IncludeResult> {
        Some(IncludeResult { name: name.into(), data: self.0.text(name)? })
    }
}

fn camel_case(name: &str) -> String {
    name.split('_').map(|word| word[..1].to_uppercase() + &word[1..].to_lowercase()).collect()
}

/// All that belongs in `spirv`.
fn outputs(sources: &Sources) -> Result<Files, String> {
    let mut files = Files::new();
    let mut variants = String::new();
    let mut arms = String::new();
    for kernel in sources.0.keys().filter_map(|name| name.strip_suffix(".comp")) {
        let builds = thread::scope(|scope| {
            let compile = |build| scope.spawn(move || sources.compile(kernel, build));
            let threads: Vec<_> = (0..1 << SWITCHES.len()).map(compile).collect();
            threads.into_iter().map(|thread| thread.join().expect("glslang panicked")).collect::<Result<Vec<_>, _>>()
        })?;
        let variant = camel_case(kernel);
        writeln!(variants, "    {variant},").unwrap();
        writeln!(arms, "            Self::{variant} => [").unwrap();
        for code in &builds {
            // Most kernels ignore some switches, and equal builds share a file.
            let first = builds.iter().position(|other| other == code).expect("a build equals itself");
            let name = format!("{kernel}.{first}.spv");
            writeln!(arms, "                &include_bytes!(\"{name}\")[..],").unwrap();
            files.insert(name, code.clone());
        }
        writeln!(arms, "            ][build],").unwrap();
    }
    let settings = sources.settings();
    let hash = source_hash::of(&vulkan_crate().join("kernels")).map_err(|error| error.to_string())?;
    let code = format!(
        "// Written by `cargo shaders`, as are the other files of this folder.\n\n\
         /// Of the GLSL that the shaders were compiled from.\npub const SOURCE_HASH: u64 = {hash:#018x};\n\n\
         {DERIVE}\npub enum Shader {{\n{variants}}}\n\n\
         impl Shader {{\n    fn code(self, build: usize) -> &'static [u8] {{\n        match self {{\n{arms}        }}\n    }}\n}}\n\n\
         {DERIVE}\npub enum Setting {{\n{settings}}}\n"
    );
    files.insert("shaders.rs".into(), code.into_bytes());
    Ok(files)
}

fn run(only_checks: bool) -> Result<(), Box<dyn std::error::Error>> {
    let folder = vulkan_crate().join("spirv");
    let wanted = outputs(&Sources(read_folder(&vulkan_crate().join("kernels"))?))?;
    let found = read_folder(&folder)?;
    for name in wanted.keys().chain(found.keys()).filter(|&name| wanted.get(name) != found.get(name)) {
        match wanted.get(name) {
            _ if only_checks => return Err(format!("spirv/{name} is out of date\n  run `cargo shaders`").into()),
            Some(bytes) => fs::write(folder.join(name), bytes)?,
            None => fs::remove_file(folder.join(name))?,
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    let only_checks = env::args().any(|argument| argument == "--check");
    run(only_checks).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
