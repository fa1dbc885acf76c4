//! Models, and what needs no engine: tokens, text and schemas.

use std::ffi::c_char;
use std::sync::{Mutex, OnceLock};

use outcore::{ChatTemplate, Decoder, Grammar, Message, Model};

use crate::arguments::{Buffer, free, given, list, locked, path, string, utf8, write_sized};
use crate::status::{Outcome, guarded, invalid, outcore_status};

/// An open model, whose weights have not been read.
pub struct outcore_model(pub(crate) Model, OnceLock<ChatTemplate>);

/// A JSON schema, compiled for one model's tokens.
pub struct outcore_schema(pub(crate) Grammar);

/// Turns tokens into whole characters, one token at a time.
pub struct outcore_decoder(Mutex<(Model, Decoder)>);

#[repr(C)]
pub struct outcore_model_info {
    pub size: usize,
    /// The longest sequence that it was made for.
    pub context: usize,
    /// The length of a row of logits.
    pub vocabulary: usize,
}

#[repr(C)]
pub struct outcore_chat_message {
    /// "system", "user" or "assistant".
    pub role: *const c_char,
    pub content: *const c_char,
}

/// Opens a GGUF file, the first shard of one, or a folder of safetensors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_model_open(
    file: *const c_char,
    model: Option<&mut *mut outcore_model>,
) -> outcore_status {
    guarded(|| {
        // SAFETY: the crate's rule.
        let file = given(unsafe { path(file, "the path") }?, "the path")?;
        let out = given(model, "the pointer for the model")?;
        *out = Box::into_raw(Box::new(outcore_model(Model::open(&file)?, OnceLock::new())));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn outcore_model_free(model: Option<Box<outcore_model>>) {
    drop(model);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_model_describe(
    model: Option<&outcore_model>,
    info: *mut outcore_model_info,
) -> outcore_status {
    let make = || {
        let outcore_model(model, _) = given(model, "the model")?;
        Ok(outcore_model_info { size: 0, context: model.context(), vocabulary: model.vocabulary() })
    };
    // SAFETY: the crate's rule.
    guarded(|| unsafe { write_sized(info, "the info", make) })
}

/// A text that is the `start` of a sequence gets the model's first token before it, if there is one. Control tokens that
/// it spells count as such: for what a player typed, use outcore_tokenize_chat.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_tokenize(
    model: Option<&outcore_model>,
    text: *const c_char,
    length: usize,
    start: bool,
    tokens: *mut u32,
    capacity: usize,
    count: Option<&mut usize>,
) -> outcore_status {
    guarded(|| {
        // SAFETY: the crate's rule.
        let (text, out) = unsafe { (list(text.cast(), length, "the text")?, Buffer::new(tokens, capacity, count)?) };
        let tokenizer = given(model, "the model")?.0.tokenizer()?;
        let text = utf8(text, "the text")?;
        out.fill(&if start { tokenizer.encode_prompt(text)? } else { tokenizer.encode(text)? })
    })
}

/// The whole prompt that asks for the next message of a chat, by the model's template. Messages stay text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_tokenize_chat(
    model: Option<&outcore_model>,
    messages: *const outcore_chat_message,
    message_count: usize,
    tokens: *mut u32,
    capacity: usize,
    count: Option<&mut usize>,
) -> outcore_status {
    guarded(|| {
        // SAFETY: the crate's rule.
        let (messages, out) =
            unsafe { (list(messages, message_count, "the messages")?, Buffer::new(tokens, capacity, count)?) };
        // SAFETY: likewise.
        let text = |start, name| given(unsafe { string(start, name) }?, name);
        let message =
            |it: &outcore_chat_message| Ok(Message::new(text(it.role, "a role")?, text(it.content, "a content")?));
        let messages: Vec<Message> = messages.iter().map(message).collect::<Outcome<_>>()?;
        let outcore_model(model, compiled) = given(model, "the model")?;
        let tokenizer = model.tokenizer()?;
        let template = match compiled.get() {
            Some(template) => template,
            None => ChatTemplate::of_model(tokenizer).map(|template| compiled.get_or_init(|| template))?,
        };
        out.fill(&template.encode(tokenizer, &messages)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn outcore_decoder_new(
    model: Option<&outcore_model>,
    decoder: Option<&mut *mut outcore_decoder>,
) -> outcore_status {
    guarded(|| {
        let model = given(model, "the model")?.0.clone();
        let out = given(decoder, "the pointer for the decoder")?;
        *out = Box::into_raw(Box::new(outcore_decoder(Mutex::new((model, Decoder::default())))));
        Ok(())
    })
}

/// Gives the characters that these tokens complete. If they are the `last`, it gives the rest too, and starts anew.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_decode(
    decoder: Option<&outcore_decoder>,
    tokens: *const u32,
    count: usize,
    last: bool,
    text: *mut c_char,
    capacity: usize,
    length: Option<&mut usize>,
) -> outcore_status {
    guarded(|| {
        // SAFETY: the crate's rule.
        let (tokens, out) =
            unsafe { (list(tokens, count, "the tokens")?, Buffer::new(text.cast(), capacity, length)?) };
        let (model, own) = &mut *locked(&given(decoder, "the decoder")?.0, "decoder")?;
        let tokenizer = model.tokenizer()?;
        let mut next = own.clone();
        let mut text: String = tokens.iter().map(|&id| next.push(tokenizer, id)).collect();
        text.extend(last.then(|| std::mem::take(&mut next).finish()));
        out.fill(text.as_bytes()).map(|()| *own = next)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_decoder_free(decoder: *mut outcore_decoder) -> outcore_status {
    // SAFETY: the crate's rule.
    guarded(|| unsafe { free(decoder, |own| &own.0, "decoder") })
}

/// A keyword that cannot be enforced is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_schema_new(
    model: Option<&outcore_model>,
    json: *const c_char,
    schema: Option<&mut *mut outcore_schema>,
) -> outcore_status {
    guarded(|| {
        // SAFETY: the crate's rule.
        let json = given(unsafe { string(json, "the schema") }?, "the schema")?;
        let out = given(schema, "the pointer for the schema")?;
        let value = serde_json::from_str(json.trim_start_matches('\u{feff}'));
        let value = value.map_err(|error| invalid(format!("the schema is not JSON: {error}\n  correct it")))?;
        *out =
            Box::into_raw(Box::new(outcore_schema(Grammar::json(given(model, "the model")?.0.tokenizer()?, &value)?)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn outcore_schema_free(schema: Option<Box<outcore_schema>>) {
    drop(schema);
}
