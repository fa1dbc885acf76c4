//! Lowers a JSON schema to the plain kind that `llguidance` compiles in proportion to its size.
//!
//! A value must meet several schemas at once: those of `allOf`, of `$ref` and of a chosen option. They are merged here,
//! where the work is counted, so that each node of the result is one reference, one choice or one type. Annotations and
//! keywords that constrain nothing are left behind. A keyword that constrains and cannot be enforced is refused by
//! name.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};

use super::keywords::{
    CHOICES, DEPENDENCIES, Identity, Subschema, TYPES, allows_all, bound, has_type, narrow_types, unenforceable,
    unevaluated,
};
use super::memory::CompileBudget;
use super::pattern::{KeyPattern, Keys};
use super::{oneof, scalar};
use crate::{Error, Grammar};

/// The most levels of schemas, counting those that references lead to.
const MAX_DEPTH: usize = 100;
/// The most properties, and optional properties, in one object. `llguidance` takes time with the square of both, and of
/// the second for each token.
const MAX_PROPERTIES: usize = 2000;
pub(super) const MAX_OPTIONAL: usize = 1000;
/// The heap that a node of the result takes, and that a value of an `enum` takes for each of its bytes.
const NODE_BYTES: usize = 800;
const VALUE_BYTES: usize = 40;

/// The JSON object that means the same as `schema`.
pub(super) fn lower(schema: &Value, budget: CompileBudget) -> Result<Value, Error> {
    let mut lowering = Lowering {
        root: schema,
        budget,
        depth: 0,
        definitions: Vec::new(),
        definition_indices: HashMap::new(),
        exclusive: Vec::new(),
    };
    let mut lowered = match lowering.all_of(&[schema])? {
        Value::Bool(true) => json!({}),
        Value::Bool(false) => return Err(Error::grammar("it allows no value")),
        lowered => lowered,
    };
    oneof::check(&lowering.exclusive, &lowering.definitions)?;
    if !lowering.definitions.is_empty() {
        lowered["$defs"] = lowering.definitions.into();
    }
    Ok(lowered)
}

/// The definition that a lowered schema refers to, or itself. A definition that is still being lowered is null.
pub(crate) fn resolve<'a>(lowered: &'a Value, definitions: &'a [Value]) -> &'a Value {
    let follow =
        |lowered: &&'a Value| definitions.get(lowered["$ref"].as_str()?.rsplit('/').next()?.parse::<usize>().ok()?);
    std::iter::successors(Some(lowered), follow).take(MAX_DEPTH).last().unwrap_or(lowered)
}

struct Lowering<'a> {
    root: &'a Value,
    budget: CompileBudget,
    depth: usize,
    /// What references lead to, lowered once for each set of parts.
    definitions: Vec<Value>,
    definition_indices: HashMap<Vec<Identity>, usize>,
    /// The lowered options of each `oneOf`, which can be compared once all definitions are there.
    exclusive: Vec<Vec<Value>>,
}

impl<'a> Lowering<'a> {
    fn all_of(&mut self, schemas: &[&'a Value]) -> Result<Value, Error> {
        self.with(Vec::new(), schemas)
    }

    /// Lowers `parts` together with `schemas` and all that those refer to.
    fn with(&mut self, mut parts: Vec<Subschema<'a>>, schemas: &[&'a Value]) -> Result<Value, Error> {
        self.budget.spend(NODE_BYTES + parts.len() * size_of::<Subschema>())?;
        let mut seen: HashSet<*const _> = parts.iter().map(|part| std::ptr::from_ref(part.schema)).collect();
        let mut unread: Vec<&Value> = schemas.iter().rev().copied().collect();
        let mut refers = false;
        let mut is_outermost = !parts.iter().any(Subschema::constrains);
        while let Some(schema) = unread.pop() {
            self.budget.spend(size_of::<Subschema>() * 4)?;
            is_outermost &= unread.is_empty();
            let part = match schema {
                Value::Bool(false) => return Ok(false.into()),
                Value::Object(schema) if seen.insert(schema) => Subschema { schema, chosen: [false; 2], is_outermost },
                Value::Object(_) | Value::Bool(true) => continue,
                _ => {
                    return Err(Error::grammar(format!(
                        "a schema must be an object, and not {:.40}",
                        schema.to_string()
                    )));
                }
            };
            unread.extend(part.list("allOf")?.iter().rev());
            if let Some(path) = part.read("$ref", "a string", Value::as_str)? {
                unread.push(self.look_up(path)?);
                refers = true;
            }
            is_outermost &= !part.constrains();
            parts.push(part);
        }
        parts.retain(Subschema::constrains);
        if parts.is_empty() {
            return Ok(true.into());
        } else if !refers {
            return self.merge(parts);
        }
        let next = self.definitions.len();
        let index = *self.definition_indices.entry(parts.iter().map(Subschema::identity).collect()).or_insert(next);
        if index == next {
            self.definitions.push(Value::Null);
            self.definitions[index] = self.merge(parts)?;
        }
        Ok(match &self.definitions[index] {
            Value::Bool(allows) => (*allows).into(),
            _ => json!({"$ref": format!("#/$defs/{index}")}),
        })
    }

    /// A reference is a JSON pointer in a URI's fragment, where percent signs may escape its bytes.
    fn look_up(&self, path: &str) -> Result<&'a Value, Error> {
        let path = path.strip_prefix(self.root["$id"].as_str().unwrap_or_default()).unwrap_or(path);
        let pointer = if path.is_empty() || path == "#/" { Some("") } else { path.strip_prefix('#') };
        let found = pointer.and_then(|pointer| {
            let decoded = || self.root.pointer(&percent_encoding::percent_decode_str(pointer).decode_utf8_lossy());
            self.root.pointer(pointer).or_else(decoded)
        });
        found.ok_or_else(|| Error::grammar(format!("the $ref {path:.100} points to nothing in this schema")))
    }

    fn merge(&mut self, mut parts: Vec<Subschema<'a>>) -> Result<Value, Error> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Error::grammar(format!("it is nested deeper than the limit of {MAX_DEPTH} schemas")));
        }
        let open = parts.iter_mut().find_map(|part| Some((part.open_choice()?, part)));
        let lowered = match open {
            Some((choice, part)) => {
                part.chosen[choice] = true;
                let options = part.list(CHOICES[choice])?;
                self.choose(&parts, options, CHOICES[choice] == "oneOf")
            }
            None => self.typed(&parts),
        };
        self.depth -= 1;
        lowered
    }

    fn choose(&mut self, parts: &[Subschema<'a>], options: &'a [Value], exclusive: bool) -> Result<Value, Error> {
        let mut lowered = Vec::new();
        for option in options {
            lowered.extend(Some(self.with(parts.to_vec(), &[option])?).filter(|option| *option != false));
        }
        if exclusive && lowered.len() > 1 {
            self.budget.spend(lowered.iter().map(Grammar::schema_len).sum::<usize>() * VALUE_BYTES)?;
            self.exclusive.push(lowered.clone());
        }
        Ok(any_of(lowered))
    }

    /// Lowers parts that have no choice left.
    fn typed(&mut self, parts: &[Subschema<'a>]) -> Result<Value, Error> {
        let mut types = TYPES.to_vec();
        for part in parts {
            narrow_types(part, &mut types)?;
        }
        let values = self.values(parts, &types)?;
        if let Some(values) = &values {
            types.retain(|kind| values.iter().any(|value| has_type(value, kind)));
        }
        if types.contains(&"number") {
            types.retain(|&kind| kind != "integer");
        }
        let mut options = Vec::new();
        for &kind in &types {
            options.push(match kind {
                "integer" | "number" => scalar::number(parts, kind, &mut self.budget)?,
                "string" => scalar::string(parts, &mut self.budget)?,
                "array" => self.array(parts)?,
                "object" => self.object(parts)?,
                _ => json!({"type": kind}),
            });
        }
        let is_plain = options.iter().all(|option| option.as_object().is_some_and(|fields| fields.len() == 1));
        self.budget.spend(options.len().saturating_sub(1) * NODE_BYTES)?;
        Ok(match values {
            None if is_plain && types.len() == TYPES.len() - 1 => true.into(),
            None => any_of(options),
            Some(values) if values.is_empty() => false.into(),
            Some(values) if is_plain => json!({"enum": values}),
            Some(values) => {
                // `llguidance` tries each value against a copy of the rest.
                let mut lowered = any_of(options);
                self.budget.spend(values.len() * (NODE_BYTES + Grammar::schema_len(&lowered) * VALUE_BYTES))?;
                lowered["enum"] = values.into_iter().cloned().collect();
                lowered
            }
        })
    }

    /// The values that every `enum` and `const` has, if there is either.
    fn values(&mut self, parts: &[Subschema<'a>], types: &[&str]) -> Result<Option<Vec<&'a Value>>, Error> {
        let mut common: Option<Vec<&Value>> = None;
        for part in parts {
            let listed = part.read("enum", "a list", Value::as_array)?.map(Vec::as_slice);
            for values in listed.into_iter().chain(part.get("const").map(std::slice::from_ref)) {
                self.budget.spend(values.iter().map(Grammar::schema_len).sum::<usize>() * VALUE_BYTES)?;
                let own: HashSet<String> = values.iter().map(oneof::canonical_text).collect();
                let common = common.get_or_insert_with(|| values.iter().collect());
                common.retain(|value| own.contains(&oneof::canonical_text(value)));
                common.retain(|value| types.iter().any(|kind| has_type(value, kind)));
            }
        }
        Ok(common)
    }

    fn array(&mut self, parts: &[Subschema<'a>]) -> Result<Value, Error> {
        let mut lowered = json!({"type": "array"});
        bound(parts, "minItems", "maxItems", &mut lowered)?;
        scalar::check_min_count(&lowered, "minItems")?;
        let mut shapes = Vec::new();
        for part in parts {
            if part.get("uniqueItems") == Some(&true.into()) && lowered["maxItems"].as_u64().is_none_or(|it| it > 1) {
                return Err(unenforceable("uniqueItems"));
            }
            let needs_none = part.count("minContains")? == Some(0) && part.get("maxContains").is_none();
            if part.get("contains").is_some() && !needs_none {
                return Err(unenforceable("contains"));
            }
            // Drafts before 2020 write a tuple as a list in `items`.
            shapes.push(match part.get("items") {
                Some(Value::Array(first)) => Items { first, rest: part.get("additionalItems") },
                rest => Items { first: part.list("prefixItems")?, rest },
            });
        }
        let longest = shapes.iter().map(|shape| shape.first.len()).max().unwrap_or(0);
        let mut first = Vec::new();
        for at in 0..longest {
            first.push(self.all_of(&Vec::from_iter(shapes.iter().filter_map(|it| it.first.get(at).or(it.rest))))?);
        }
        if !first.is_empty() {
            lowered["prefixItems"] = first.into();
        }
        let mut rest: Vec<&Value> = shapes.iter().filter_map(|shape| shape.rest).collect();
        rest.extend(unevaluated(parts, "unevaluatedItems")?.filter(|_| rest.is_empty()));
        match self.all_of(&rest)? {
            Value::Bool(true) => {}
            rest => lowered["items"] = rest,
        }
        Ok(lowered)
    }

    fn object(&mut self, parts: &[Subschema<'a>]) -> Result<Value, Error> {
        let mut shapes = Vec::new();
        let mut required = Vec::new();
        for part in parts {
            shapes.push(self.shape(part)?);
            // Draft 3 has `required: true` in a property, and tools still write it.
            if !part.get("required").is_some_and(Value::is_boolean) {
                let names = part.list("required")?.iter().map(Value::as_str).collect::<Option<Vec<_>>>();
                required.extend(names.ok_or_else(|| Error::grammar("required must be a list of strings"))?);
            }
        }
        let key_schemas: Vec<&Value> = parts.iter().filter_map(|part| part.get("propertyNames")).collect();
        let key_schema = self.all_of(&key_schemas)?;
        let keys = Keys::of(&key_schema, &self.definitions, &mut self.budget)?;
        let mut rest: Vec<&Value> = shapes.iter().filter_map(|shape| shape.rest).collect();
        let unevaluated = unevaluated(parts, "unevaluatedProperties")?.filter(|_| rest.is_empty());
        rest.extend(unevaluated);

        let mut properties = Map::new();
        let listed = shapes.iter().flat_map(|shape| shape.named).flat_map(Map::keys).map(String::as_str);
        for name in listed.chain(keys.listed()).chain(required.iter().copied()) {
            if properties.len() > MAX_PROPERTIES {
                break;
            } else if !properties.contains_key(name) {
                self.budget.spend(name.len() * VALUE_BYTES + shapes.len())?;
                let mut schemas: Vec<&Value> = shapes.iter().flat_map(|shape| shape.schemas_of(name)).collect();
                schemas.extend(unevaluated.filter(|_| schemas.is_empty()));
                properties.insert(name.into(), if keys.allow(name) { self.all_of(&schemas)? } else { false.into() });
            }
        }
        let mut lowered = json!({"type": "object"});
        bound(parts, "minProperties", "maxProperties", &mut lowered)?;
        self.check_counts(&lowered, properties.len(), HashSet::<&&str>::from_iter(&required).len())?;

        let mut patterned = self.patterned(&shapes, &properties)?;
        let mut rest = self.all_of(&rest)?;
        if !matches!(keys, Keys::Any) {
            if !patterned.is_empty() {
                return Err(unenforceable("propertyNames beside patternProperties"));
            }
            let rest = std::mem::replace(&mut rest, false.into());
            if let Keys::Matching(pattern) = &keys {
                self.check_overlap(pattern, &rest, &properties, "propertyNames")?;
                patterned.insert(pattern.source.clone(), rest);
            }
        }
        for (keyword, schemas) in [("properties", properties), ("patternProperties", patterned)] {
            if !schemas.is_empty() {
                lowered[keyword] = schemas.into();
            }
        }
        if !required.is_empty() {
            lowered["required"] = required.into();
        }
        if rest != true {
            lowered["additionalProperties"] = rest;
        }
        Ok(lowered)
    }

    fn shape(&mut self, part: &Subschema<'a>) -> Result<Properties<'a>, Error> {
        for keyword in DEPENDENCIES {
            let asks_nothing = |need: &Value| allows_all(need) || need.as_array().is_some_and(Vec::is_empty);
            if !part.map(keyword)?.into_iter().flat_map(Map::values).all(asks_nothing) {
                return Err(unenforceable(keyword));
            }
        }
        let mut patterned = Vec::new();
        for (source, schema) in part.map("patternProperties")?.into_iter().flatten() {
            patterned.push((KeyPattern::all_of(&[source], &mut self.budget)?, schema));
        }
        Ok(Properties { named: part.map("properties")?, patterned, rest: part.get("additionalProperties") })
    }

    fn check_counts(&mut self, lowered: &Value, properties: usize, required: usize) -> Result<(), Error> {
        let optional = properties.saturating_sub(required);
        if properties > MAX_PROPERTIES || optional > MAX_OPTIONAL {
            let limit = format!("the limit of {MAX_PROPERTIES} properties, of which {MAX_OPTIONAL} may be optional");
            return Err(Error::grammar(format!("an object is larger than {limit}")));
        }
        scalar::check_min_count(lowered, "minProperties")?;
        // `llguidance` then writes the whole object once for each optional property.
        let is_counted = lowered.get("minProperties").or(lowered.get("maxProperties")).is_some();
        self.budget.spend(if is_counted { optional * properties * NODE_BYTES } else { 0 })
    }

    fn patterned(
        &mut self,
        shapes: &[Properties<'a>],
        named: &Map<String, Value>,
    ) -> Result<Map<String, Value>, Error> {
        let mut patterned = Map::new();
        for (pattern, _) in shapes.iter().flat_map(|shape| &shape.patterned) {
            let schema_in = |shape: &Properties<'a>| {
                let same = shape.patterned.iter().find(|(other, _)| other.source == pattern.source);
                same.map(|&(_, schema)| schema).or(shape.rest)
            };
            let lowered = self.all_of(&Vec::from_iter(shapes.iter().filter_map(schema_in)))?;
            self.check_overlap(pattern, &lowered, named, "patternProperties")?;
            // `llguidance` checks each pair of patterns for keys in common.
            self.budget.spend(patterned.len() * NODE_BYTES * 8)?;
            patterned.insert(pattern.source.clone(), lowered);
        }
        Ok(patterned)
    }

    /// `llguidance` merges a pattern's schema into each property that matches it, with no limit where both have
    /// choices.
    fn check_overlap(
        &mut self,
        pattern: &KeyPattern,
        lowered: &Value,
        named: &Map<String, Value>,
        keyword: &str,
    ) -> Result<(), Error> {
        let text = lowered.to_string();
        for (name, own) in named.iter().filter(|(name, _)| pattern.matches(name)) {
            if ["\"$ref\"", "\"anyOf\"", "\"enum\""].iter().any(|choice| text.contains(choice)) {
                return Err(unenforceable(&format!("{keyword} with choices, where the property {name:.40} matches")));
            }
            let size = Grammar::schema_len(resolve(own, &self.definitions)) + text.len();
            self.budget.spend(size * VALUE_BYTES)?;
        }
        Ok(())
    }
}

/// What one part says of an array's items.
struct Items<'a> {
    first: &'a [Value],
    rest: Option<&'a Value>,
}

/// What one part says of an object's properties.
struct Properties<'a> {
    named: Option<&'a Map<String, Value>>,
    patterned: Vec<(KeyPattern, &'a Value)>,
    rest: Option<&'a Value>,
}

impl<'a> Properties<'a> {
    fn schemas_of(&self, name: &str) -> Vec<&'a Value> {
        let matching = self.patterned.iter().filter(|(pattern, _)| pattern.matches(name)).map(|&(_, schema)| schema);
        let own: Vec<&Value> = self.named.and_then(|named| named.get(name)).into_iter().chain(matching).collect();
        if own.is_empty() { self.rest.into_iter().collect() } else { own }
    }
}

fn any_of(mut options: Vec<Value>) -> Value {
    match options.len() {
        0 => false.into(),
        1 => options.remove(0),
        _ => Value::Object(Map::from_iter([("anyOf".into(), options.into())])),
    }
}
