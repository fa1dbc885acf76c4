//! Reads `quantization_config`, and refuses what outcore does not implement.
//!
//! Which matrices are quantized, and how, their tensors tell. So lists of modules are not read. Nor are the settings for
//! activations and for KV: those keep the finer forms that they have with any other weights.

use serde_json::{Map, Value as Json, json};

use crate::planes::Order;
use crate::safetensors::config::USE_GGUF;
use crate::safetensors::fields::Fields;
use crate::{Error, JsonKeys, KeyPatterns};

/// Settings that change what stored weights mean.
const KEYS: JsonKeys = JsonKeys {
    significant: KeyPatterns("*rotat* *transform* *hadamard* *spars* *adapter* *marlin* *_format"),
    harmless: KeyPatterns("*_version"),
};

/// What the tensors do not tell.
#[derive(Default)]
pub(in crate::safetensors) struct Quantization {
    /// That of matrices of 4-bit integers, if the method has any.
    pub(super) integer_order: Option<Order>,
    /// The numbers of rows, and of columns, that the settings give to one scale.
    pub(super) scale_rows: Vec<usize>,
    pub(super) scale_columns: Vec<usize>,
    /// Whether the settings have integers with zero points, and integers without.
    pub(super) has_asymmetric: bool,
    pub(super) has_symmetric: bool,
}

/// A method's settings, or those for some of the modules.
struct Method<'a> {
    name: &'a str,
    fields: Fields,
}

impl Quantization {
    pub fn read(config: &Fields, architecture: &str) -> Result<Self, Error> {
        let fields = config.object("quantization_config")?;
        let text = |key: &str| fields.map.get(key).and_then(Json::as_str).map(str::to_lowercase);
        let name = match text("quant_method") {
            // MLX's files may have both fields, and name no method in either.
            _ if config.has("quantization") => "MLX".into(),
            _ if !config.has("quantization_config") => return Ok(Self::default()),
            Some(name) => name,
            None if fields.has("quant_algo") => "modelopt".into(),
            None if fields.has("load_in_8bit") || fields.has("load_in_4bit") => "bitsandbytes".into(),
            None => "an unnamed method".into(),
        };
        let method = Method { name: &name, fields };
        let mut found = Self::default();
        match name.as_str() {
            "gptq" => found.gptq(&method)?,
            "awq" => found.awq(&method)?,
            "compressed-tensors" => found.compressed_tensors(&method)?,
            "fp8" | "fbgemm_fp8" => found.fp8(&method)?,
            "modelopt" => modelopt(&method)?,
            "mxfp4" if architecture == "gpt-oss" => {}
            _ => {
                let cause = format!("these safetensors are quantized with {name}, which outcore does not read");
                return Err(Error::refused(&config.path, cause, USE_GGUF));
            }
        }
        match method.fields.unread(KEYS).next() {
            Some((key, value)) => Err(method.refusal(key, value, "only weights without it")),
            None => Ok(found),
        }
    }

    /// AutoGPTQ saves a bias of zeros for each matrix that has none.
    pub fn adds_biases(&self) -> bool {
        matches!(self.integer_order, Some(Order::Gptq { .. }))
    }

    fn gptq(&mut self, method: &Method) -> Result<(), Error> {
        let formats = json!(["gptq", "gptq_v2"]);
        let format = method.one_of("checkpoint_format", &formats)?.or(method.one_of("format", &formats)?);
        self.integer_order = Some(Order::Gptq { is_version_1: format.is_none_or(|format| format == "gptq") });
        method.fields.required::<Json>("bits")?;
        self.gptq_modules(method)?;
        // Patterns of modules, with the settings that they replace. A pattern that starts with a minus leaves them out.
        let dynamic = method.fields.object("dynamic")?;
        for pattern in dynamic.map.keys().filter(|pattern| !pattern.starts_with('-')) {
            let mut map = method.fields.map.clone();
            map.extend(dynamic.object(pattern)?.map);
            self.gptq_modules(&method.part(map))?;
        }
        Ok(())
    }

    fn gptq_modules(&mut self, method: &Method) -> Result<(), Error> {
        method.one_of("bits", &json!([4]))?;
        method.one_of("pack_dtype", &json!(["int32", "torch.int32"]))?;
        let group_size = method.fields.optional("group_size")?.unwrap_or(128);
        self.add_group_size(method, "group_size", group_size, 32)?;
        // Act-order puts columns from all over a row into one group, unless the groups are fixed beforehand.
        let is_on = |key| method.fields.optional(key).map(|flag| flag == Some(true));
        if is_on("desc_act")? && !is_on("static_groups")? && group_size != -1 {
            return Err(method.refusal(
                "desc_act",
                &json!(true),
                "act-order only with static_groups or a group_size of -1",
            ));
        }
        Ok(())
    }

    fn awq(&mut self, method: &Method) -> Result<(), Error> {
        self.integer_order = Some(Order::Awq);
        for key in ["bits", "w_bit"] {
            method.one_of(key, &json!([4]))?;
        }
        for key in ["version", "format", "checkpoint_format"] {
            method.one_of(key, &json!(["gemm"]))?;
        }
        method.one_of("zero_point", &json!([true]))?;
        if let Some(backend) = method.fields.optional::<Json>("backend")?.filter(|backend| backend == "llm-awq") {
            return Err(method.refusal("backend", &backend, "only AutoAWQ's files"));
        }
        let key = if method.fields.has("q_group_size") { "q_group_size" } else { "group_size" };
        self.add_group_size(method, key, method.fields.optional(key)?.unwrap_or(128), 32)
    }

    fn fp8(&mut self, method: &Method) -> Result<(), Error> {
        method.one_of("fmt", &json!(["e4m3", "float8_e4m3fn"]))?;
        method.one_of("scale_fmt", &json!(["float", "ue8m0"]))?;
        self.add_rectangle(method, "weight_block_size")
    }

    fn compressed_tensors(&mut self, method: &Method) -> Result<(), Error> {
        self.integer_order = Some(Order::Rows);
        let sparsity = method.fields.object("sparsity_config")?;
        if let Some(format) = sparsity.optional::<Json>("format")?.filter(|format| format != "dense") {
            return Err(method.refusal("sparsity_config", &format, "only \"dense\""));
        }
        let groups = method.fields.object("config_groups")?;
        for name in groups.map.keys() {
            let mut group = groups.object(name)?;
            if !group.has("weights") {
                continue;
            } else if !group.has("format") {
                group.map.insert("format".into(), method.fields.required("format")?);
            }
            self.compressed_group(&method.part(group.map))?;
        }
        Ok(())
    }

    fn compressed_group(&mut self, group: &Method) -> Result<(), Error> {
        let weights = group.part(group.fields.object("weights")?.map);
        let is_float = weights.one_of("type", &json!(["int", "float"]))?.is_some_and(|kind| kind == "float");
        let bits = weights.fields.optional("num_bits")?.unwrap_or(8);
        let group_size = weights.fields.optional("group_size")?.unwrap_or(-1);
        weights.one_of("actorder", &json!([false, "weight", "static"]))?;
        let (formats, strategies) = match (is_float, bits) {
            (false, 4) => {
                let is_symmetric = weights.fields.optional("symmetric")?.unwrap_or(true);
                self.has_symmetric |= is_symmetric;
                self.has_asymmetric |= !is_symmetric;
                self.add_group_size(&weights, "group_size", group_size, 32)?;
                (json!(["pack-quantized"]), json!(["group", "channel"]))
            }
            (true, 4) => {
                weights.one_of("group_size", &json!([16, 32]))?;
                let format = if group_size == 32 { "mxfp4-pack-quantized" } else { "nvfp4-pack-quantized" };
                (json!([format]), json!(["tensor_group", "group"]))
            }
            (true, 8) => {
                self.add_group_size(&weights, "group_size", group_size, 128)?;
                self.add_rectangle(&weights, "block_structure")?;
                (json!(["float-quantized", "naive-quantized"]), json!(["tensor", "channel", "group", "block"]))
            }
            _ => return Err(weights.refusal("num_bits", &json!(bits), "integers of 4 bits, and floats of 4 and 8")),
        };
        if is_float {
            weights.one_of("symmetric", &json!([true]))?;
        }
        weights.one_of("strategy", &strategies)?;
        if group.fields.map["format"] != "mixed-precision" {
            group.one_of("format", &formats)?;
        }
        Ok(())
    }

    /// A size of -1 is a whole row.
    fn add_group_size(&mut self, method: &Method, key: &str, size: i32, multiple: i32) -> Result<(), Error> {
        match size {
            -1 => {}
            1.. if size % multiple == 0 => self.scale_columns.push(size as usize),
            _ => return Err(method.refusal(key, &json!(size), &format!("-1 and multiples of {multiple}"))),
        }
        Ok(())
    }

    fn add_rectangle(&mut self, method: &Method, key: &str) -> Result<(), Error> {
        let Some([rows, columns]) = method.fields.optional::<[usize; 2]>(key)? else { return Ok(()) };
        if rows == 0 || columns == 0 || !columns.is_multiple_of(128) {
            return Err(method.refusal(key, &json!([rows, columns]), "blocks whose columns are a multiple of 128"));
        }
        self.scale_rows.push(rows);
        self.scale_columns.push(columns);
        Ok(())
    }
}

fn modelopt(method: &Method) -> Result<(), Error> {
    let algorithms =
        json!(["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"]);
    method.one_of("quant_algo", &algorithms)?;
    let layers = method.fields.object("quantized_layers")?;
    for name in layers.map.keys() {
        let layer = method.part(layers.object(name)?.map);
        if layer.one_of("quant_algo", &algorithms)?.is_some_and(|name| name == "NVFP4" || name == "W4A16_NVFP4") {
            layer.one_of("group_size", &json!([16]))?;
        }
    }
    Ok(())
}

impl Method<'_> {
    fn part(&self, map: Map<String, Json>) -> Self {
        Self { name: self.name, fields: Fields::new(&self.fields.path, map) }
    }

    /// Which of a list of values a setting has, if it is present. The case of letters does not count.
    fn one_of(&self, key: &str, supported: &Json) -> Result<Option<Json>, Error> {
        let Some(value) = self.fields.optional::<Json>(key)? else { return Ok(None) };
        let supported = supported.as_array().expect("it is a list");
        let texts: Vec<String> = supported.iter().map(Json::to_string).collect();
        match texts.iter().position(|text| text.eq_ignore_ascii_case(&value.to_string())) {
            Some(index) => Ok(Some(supported[index].clone())),
            None => Err(self.refusal(key, &value, &format!("only {}", texts.join(", ")))),
        }
    }

    fn refusal(&self, key: &str, value: &Json, supported: &str) -> Error {
        let value: String = value.to_string().chars().take(80).collect();
        let cause = format!(
            "these safetensors are quantized with {} and {key} = {value}, and outcore reads {supported}",
            self.name
        );
        Error::refused(&self.fields.path, cause, USE_GGUF)
    }
}
