//! The config file. Its values become the flags' defaults, so the environment and the command line come first.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf, is_separator};

use anyhow::{Result, anyhow};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use toml::{Table, Value};

use crate::input;
use crate::terminal::usage;

const PROFILES: &str = "profiles";
const HEADING: &str = "Config file";

/// By the long flag's name, or `model`.
type Values = BTreeMap<String, Vec<String>>;

pub fn flags() -> [Arg; 2] {
    let config = Arg::new("config").long("config").value_name("FILE").value_parser(value_parser!(PathBuf));
    let profile = Arg::new("profile").long("profile").value_name("NAME");
    [
        config.help("TOML whose keys are the long flags [default: outcore/config.toml in the user's config folder]"),
        profile.help("Also use the keys of its table [profiles.NAME]"),
    ]
    .map(|flag| flag.global(true).help_heading(HEADING))
}

/// Gives `parser` the values of the file and the profile that the command line or the environment names.
pub fn apply(parser: Command) -> Result<Command> {
    // What is missing or wrong may not be so once the file has been read.
    let early = parser.clone().ignore_errors(true).try_get_matches().ok();
    let Some((name, early)) = early.as_ref().and_then(|matches| matches.subcommand()) else { return Ok(parser) };
    let named = early.try_get_one::<PathBuf>("config");
    let profile = early.try_get_one::<String>("profile");
    let named = named.ok().flatten().cloned();
    let profile = profile.ok().flatten();
    let usual = || outcore_system::config_folder().map(|folder| folder.join("config.toml"));
    let Some(path) = named.or_else(|| usual().filter(|path| profile.is_some() || path.exists())) else {
        return Ok(parser);
    };
    let values = read(&input::text(&path)?, profile.map(String::as_str), &parser);
    let mut values = values.map_err(|error| usage(format_args!("{}: {error}", path.display())))?;
    parser.find_subcommand(name).into_iter().for_each(|command| remove_overridden(&mut values, command, early));
    Ok(with_defaults(parser, &values))
}

/// A flag on the command line or in the environment also overrides the file's keys that it cannot be used with.
fn remove_overridden(values: &mut Values, command: &Command, matches: &ArgMatches) {
    let is_given = |arg: &Arg| matches.value_source(arg.get_id().as_str()) > Some(ValueSource::DefaultValue);
    for arg in command.get_arguments() {
        for other in command.get_arg_conflicts_with(arg) {
            for (given, overridden) in [(arg, other), (other, arg)] {
                if is_given(given) {
                    values.remove(key_of(overridden));
                }
            }
        }
    }
}

fn key_of(arg: &Arg) -> &str {
    arg.get_long().unwrap_or(if arg.get_id() == "model" { "model" } else { "" })
}

fn all_args(command: &Command) -> Vec<&Arg> {
    command.get_arguments().chain(command.get_subcommands().flat_map(all_args)).collect()
}

fn with_defaults(command: Command, values: &Values) -> Command {
    let configure = |arg: Arg| match values.get(key_of(&arg)) {
        Some(values) => {
            // The help would show a key. It shows no default for a switch, and clap refuses to hide that.
            let takes_value = arg.get_action().takes_values();
            arg.default_values(values).required(false).hide_default_value(takes_value)
        }
        None => arg,
    };
    command.mut_args(configure).mut_subcommands(|command| with_defaults(command, values))
}

/// Checks every profile, so that a mistake shows when it is made.
fn read(text: &str, wanted: Option<&str>, parser: &Command) -> Result<Values> {
    let line = |error: &toml::de::Error| text[..error.span().map_or(0, |span| span.start)].split('\n').count();
    // Its own message would quote the line, which may hold a key.
    let malformed =
        |error| anyhow!("line {}: {}\n  write TOML, such as vram = \"8GiB\"", line(&error), error.message());
    let top = text.parse::<Table>().map_err(malformed)?;
    let mut top: Table = top.into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect();
    let default = top.remove("profile");
    let profiles = top.remove(PROFILES).unwrap_or(Table::new().into());
    let misplaced = || anyhow!("a profile is a table\n  start each with a line such as [{PROFILES}.NAME]");
    let default = default.as_ref().map(|name| name.as_str().ok_or_else(misplaced)).transpose()?;
    let args = all_args(parser);
    let wanted = wanted.or(default);
    let profiles = profiles.as_table().ok_or_else(misplaced)?;
    let mut values = table(&top, &args)?;
    let mut found = wanted.is_none();
    for (name, profile) in profiles {
        let own =
            table(profile.as_table().ok_or_else(misplaced)?, &args).map_err(|error| anyhow!("in {name}, {error}"))?;
        if wanted.is_some_and(|wanted| wanted.eq_ignore_ascii_case(name)) {
            values.extend(own);
            found = true;
        }
    }
    let names: Vec<&String> = profiles.keys().collect();
    let missing = |name| anyhow!("there is no profile {name:?}\n  add [{PROFILES}.{name}], or use one of {names:?}");
    if found { Ok(values) } else { Err(missing(wanted.unwrap_or_default())) }
}

fn table(table: &Table, args: &[&Arg]) -> Result<Values> {
    let entry = |(spelled, value): (&String, &Value)| {
        let key = spelled.to_lowercase().replace('_', "-").trim_start_matches('-').to_owned();
        let own = |arg: &&&Arg| !key.is_empty() && key_of(arg) == key && arg.get_help_heading() != Some(HEADING);
        let args: Vec<&Arg> = args.iter().filter(own).copied().collect();
        let unknown = || {
            anyhow!(
                "no command has the flag --{spelled}\n  use long flags as keys, and [{PROFILES}.NAME] for a profile"
            )
        };
        let repeats = matches!(args.first().ok_or_else(unknown)?.get_action(), ArgAction::Append);
        let items = value.as_array().filter(|_| repeats).map_or(std::slice::from_ref(value), |items| items);
        let texts = items.iter().map(|item| checked(item, &args)).collect::<Result<_, String>>();
        Ok((key, texts.map_err(|cause| anyhow!("{spelled}: {cause}\n  see the command's --help"))?))
    };
    table.iter().map(entry).collect()
}

/// A value as it would be typed, if one of the flags with its key takes it.
fn checked(value: &Value, args: &[&Arg]) -> Result<String, String> {
    let text = match value {
        // No shell has seen it.
        Value::String(text) => {
            match text.strip_prefix('~').and_then(|rest| rest.strip_prefix(is_separator)).zip(env::home_dir()) {
                Some((rest, home)) => Path::join(&home, rest).display().to_string(),
                None => text.clone(),
            }
        }
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Boolean(flag) => flag.to_string(),
        other => return Err(format!("this takes a string, a number, true or false, and not a {}", other.type_str())),
    };
    let check = |arg: &&Arg| {
        let alone = Command::new("").arg(Arg::new("value").value_parser(arg.get_value_parser().clone()));
        let error = alone.try_get_matches_from(["", "--", &text]).err()?;
        Some(std::error::Error::source(&error).map_or_else(|| format!("it cannot be {text:?}"), ToString::to_string))
    };
    args.iter().map(check).collect::<Option<Vec<_>>>().map_or(Ok(text.clone()), |mut causes| Err(causes.remove(0)))
}
