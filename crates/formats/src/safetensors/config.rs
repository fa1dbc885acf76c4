//! Converts `config.json` to GGUF's settings.

use std::path::Path;

use serde_json::{Map, Value as Json};

use super::families::{FAMILIES, Family, drafter_family};
use super::fields::Fields;
use super::quantized::Quantization;
use super::read_json;
use crate::{Error, JsonKeys, KeyPatterns, Settings, Tensor, Value};

pub(super) const USE_GGUF: &str = "use a GGUF file of this model, or its original 16-bit safetensors";
pub(super) const USE_ANOTHER: &str = "use a model without this feature";
/// Real heads have up to 512 rows. The limit bounds what is computed from the size alone.
const MAX_HEAD_SIZE: u32 = 4096;
/// The same kind of limit for layers, of which real models have up to about 130.
pub(super) const MAX_LAYERS: usize = 4096;

const KEYS: JsonKeys = JsonKeys {
    significant: KeyPatterns(
        "*rope* *rotary* *alibi* *position* *attn* *attention* *window* *causal* *head* *layer* *norm* *expert* *moe*
         *rout* *mlp* *ffn* *gat* *_act *activation* *glu* *scal* *multiplier* *factor* *softcap* *_cap *clip* *clamp*
         *limit* *residual* *emb* *logit* *qk* *kv* *bias* *quant* *weights* *sink* *mup* *_eps *epsilon* *_dim *hidden*
         *ssm* *conv_* use_* index* hc_* ple_* ngram_* engram* compress_*",
    ),
    harmless: KeyPatterns(concat!(
        // How the model was trained, or how a library is to run it.
        "_* *dropout* *_pdrop *loss* *jitter* init* *train* *checkpoint* *dtype* *float16 *fp16 *bf16 *cache* *flash*
         *_implementation *fused* *liger* *unsloth* *_name *_path *_version output_attentions output_hidden_states
         output_router_logits num_logits_to_keep ",
        // Tokens, which the tokenizer reads, and towers for images and sound.
        "*_token_id *_token_index *vision* *image* *video* *audio* mm_* ",
        // What the tensors tell.
        "bias attention_bias mlp_bias qkv_bias *intermediate_size num_experts num_local_experts num_experts_per_tok
         mtp_* num_nextn_predict_layers dspark_* ",
        // Left over from other families. transformers reads them for none of ours.
        "layer_norm_eps layer_norm_epsilon position_embedding_type max_window_layers n_positions tie_weights",
    )),
};

/// The switches for biases, and the tensors that each is for.
const BIASES: [(&str, KeyPatterns); 2] = [
    (
        "attention_bias",
        KeyPatterns("*attn_q.bias *attn_k.bias *attn_v.bias *attn_output.bias *attn_q_a.bias *_mqa.bias"),
    ),
    ("mlp_bias", KeyPatterns("*ffn_gate.bias *ffn_up.bias *ffn_down.bias")),
];

pub(super) struct Config {
    /// The fields of the text model, with the family's defaults.
    pub fields: Fields,
    pub family: &'static Family,
    pub head_size: u32,
    pub layers: usize,
    /// The layers of the multi-token prediction block. The tensors tell: fine-tunes drop the block and keep its
    /// setting.
    pub mtp_layers: usize,
    pub tied: bool,
    pub quantization: Quantization,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let outer = Fields::new(path, read_json(path)?);
        let family = drafter_family(&outer)?.map_or_else(|| model_family(&outer), Ok)?;
        let mut map = entries((family.defaults)());
        map.extend(outer.map.clone());
        map.extend(outer.object("text_config")?.map);
        let mut fields = Fields::new(path, map);
        (family.rewrite)(&mut fields)?;
        family.harmless.iter().for_each(|name| fields.read.note(name));
        entries((family.defaults)()).keys().for_each(|name| fields.read.note(name));

        let quantization = Quantization::read(&fields, family.architecture)?;
        // GGUF has no keys for these, so this is the last place that can refuse them.
        for (name, supported) in entries((family.fixed)()) {
            fields.expect(&name, supported)?;
        }
        fields.expect("is_causal", Json::Bool(true))?;
        let width: u32 = fields.required("hidden_size")?;
        let heads: u32 = fields.required("num_attention_heads")?;
        let head_size =
            check_head_size(&fields, fields.optional("head_dim")?.or(width.checked_div(heads)).unwrap_or(0))?;
        let layers = (family.layer_count)(&fields)?;
        if !(1..=MAX_LAYERS).contains(&layers) {
            return Err(fields.wrong("num_hidden_layers", format!("{layers} is not from 1 to {MAX_LAYERS}")));
        }
        // The output matrix belongs to the outer model.
        let tied = outer.optional("tie_word_embeddings")?.or(fields.optional("tie_word_embeddings")?).unwrap_or(false);
        Ok(Self { fields, family, head_size, layers, mtp_layers: 0, tied, quantization })
    }

    /// Refuses what has not been read by the time that all settings are converted.
    pub fn refuse_unread(&self) -> Result<(), Error> {
        // A window that spans the context, and layers that are all alike, say only what holds anyway.
        let context = self.fields.map.get("max_position_embeddings").and_then(Json::as_u64);
        if self.fields.map.get("sliding_window").and_then(Json::as_u64) >= context {
            self.fields.read.note("sliding_window");
        }
        let kinds = self.fields.map.get("layer_types").and_then(Json::as_array);
        if kinds.is_some_and(|kinds| kinds.iter().all(|kind| kind == "full_attention")) {
            self.fields.read.note("layer_types");
        }
        // So do other families' names for the settings that hold here.
        let activation = ["hidden_act", "hidden_activation"].into_iter().find(|name| self.fields.read.contains(name));
        let activation = activation.and_then(|name| self.fields.map.get(name));
        for name in ["hidden_act", "hidden_activation", "activation_function"] {
            if activation.is_some() && self.fields.map.get(name) == activation {
                self.fields.read.note(name);
            }
        }
        if self.fields.map.get("rope_type").is_some_and(|kind| kind == "default") {
            self.fields.read.note("rope_type");
        }
        self.fields.refuse_unread(KEYS)
    }

    /// transformers would leave out a bias that the settings switch off, and llama.cpp would add it. So it is refused,
    /// unless the method of quantization made it.
    pub fn check_biases(&self, tensors: &mut Vec<Tensor>) -> Result<(), Error> {
        for (name, biases) in BIASES {
            let is_off = self.fields.map.get(name) == Some(&Json::Bool(false)) && !self.family.harmless.contains(&name);
            if is_off && self.quantization.adds_biases() {
                tensors.retain(|tensor| !biases.matches(&tensor.name));
            }
            if let Some(bias) = tensors.iter().find(|tensor| is_off && biases.matches(&tensor.name)) {
                return Err(self.fields.wrong(name, format!("it is false, and the weights have {}", bias.name)));
            }
        }
        Ok(())
    }

    /// Sets one of the keys that begin with the architecture's name.
    pub fn set(&self, settings: &mut Settings, key: &str, value: impl Into<Value>) {
        settings.insert(format!("{}.{key}", self.family.architecture), value);
    }

    /// Sets a key from the first of `names` that is given.
    pub fn set_count(&self, settings: &mut Settings, key: &str, names: &[&str]) -> Result<(), Error> {
        let given = names.iter().find(|name| self.fields.has(name));
        self.set(settings, key, self.fields.required::<u32>(given.unwrap_or(&names[0]))?);
        Ok(())
    }

    /// All settings but RoPE's.
    pub fn settings(&self) -> Result<Settings, Error> {
        const COUNTS: [(&str, &[&str]); 5] = [
            ("vocab_size", &["vocab_size"]),
            ("context_length", &["max_position_embeddings"]),
            ("embedding_length", &["hidden_size"]),
            ("attention.head_count", &["num_attention_heads"]),
            ("attention.head_count_kv", &["num_key_value_heads", "num_attention_heads"]),
        ];
        let mut settings = Settings::new();
        settings.insert("general.architecture", self.family.architecture);
        for (key, names) in COUNTS.iter().chain(self.family.counts) {
            self.set_count(&mut settings, key, names)?;
        }
        // Only positions past those of its training need dual chunk attention, so the model's context ends there.
        let chunked = self.fields.object("dual_chunk_attention_config")?;
        if !chunked.map.is_empty() {
            let trained: u32 = chunked.required("original_max_position_embeddings")?;
            self.set(&mut settings, "context_length", trained.min(self.fields.required("max_position_embeddings")?));
        }
        // A model with only experts may have no other width.
        if self.fields.has("intermediate_size") || !self.fields.has("moe_intermediate_size") {
            self.set_count(&mut settings, "feed_forward_length", &["intermediate_size"])?;
        }
        self.set(&mut settings, "block_count", (self.layers + self.mtp_layers) as u32);
        if self.mtp_layers > 0 {
            self.set(&mut settings, "nextn_predict_layers", self.mtp_layers as u32);
        }
        for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
            self.set(&mut settings, key, self.head_size);
        }
        let epsilon: f32 = self.fields.optional("rms_norm_eps")?.unwrap_or(1e-6);
        self.set(&mut settings, "attention.layer_norm_rms_epsilon", epsilon);
        (self.family.settings)(self, &mut settings)?;
        Ok(settings)
    }
}

fn model_family(fields: &Fields) -> Result<&'static Family, Error> {
    let model_type: String = fields.required("model_type")?;
    FAMILIES.iter().find(|family| family.model_types.contains(&model_type.as_str())).ok_or_else(|| {
        let known = FAMILIES.each_ref().map(|family| family.model_types[0]).join(", ");
        let cause = format!("outcore does not run the architecture {model_type:?}");
        Error::refused(&fields.path, cause, format!("use a model whose model_type is among {known}"))
    })
}

fn entries(object: Json) -> Map<String, Json> {
    if let Json::Object(map) = object { map } else { Map::new() }
}

pub(super) fn check_head_size(fields: &Fields, size: u32) -> Result<u32, Error> {
    if !(2..=MAX_HEAD_SIZE).contains(&size) || !size.is_multiple_of(2) {
        return Err(fields.wrong("the head size", format!("{size} is not even, from 2 to {MAX_HEAD_SIZE}")));
    }
    Ok(size)
}
