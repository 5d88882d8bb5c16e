//! `trackyard chat`: each line of input is one turn.

use std::fs::File;
use std::io::{IsTerminal, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use trackyard_media::{MAX_FILE_BYTES, PDF, media_type};

use crate::client::{Client, printable};
use crate::flags;

fn content_part(path: &Path) -> Result<Value> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|it| it.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    let kind = media_type(&bytes).map_err(|complaint| anyhow!("{} {complaint}", path.display()))?;
    let url = format!("data:{kind};base64,{}", BASE64_STANDARD.encode(bytes));
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    Ok(match kind {
        PDF => json!({"type": "file", "file": {"filename": name, "file_data": url}}),
        _ => json!({"type": "image_url", "image_url": {"url": url}}),
    })
}

pub async fn run(flags: flags::Chat) -> Result<()> {
    let mut attached =
        flags.attach.iter().map(|it| content_part(it)).collect::<Result<Vec<_>>>()?;
    let client = Client::new(flags.server)?;
    let model = client.model().await?;
    let interactive = std::io::stdin().is_terminal();
    if interactive {
        eprintln!("Talking to {model}. /attach FILE adds an image or a PDF to the next question.");
        eprintln!("/clear forgets the conversation, and Ctrl-D leaves.");
    }
    let system =
        Vec::from_iter(flags.system.map(|text| json!({"role": "system", "content": text})));
    let mut messages = system.clone();
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    loop {
        if interactive {
            eprint!("\n> ");
        }
        let Some(line) = lines.next_line().await? else { return Ok(()) };
        match line.trim() {
            "" => {}
            "/clear" => (messages, attached) = (system.clone(), Vec::new()),
            line if line.split(' ').next() == Some("/attach") => {
                // Terminals quote a file that is dropped on them.
                let path = line["/attach".len()..].trim().trim_matches(['\'', '"']);
                match content_part(path.as_ref()) {
                    Ok(part) => attached.push(part),
                    Err(error) if interactive => eprintln!("error: {error:#}"),
                    Err(error) => return Err(error),
                }
            }
            question => {
                let text = json!({"type": "text", "text": question});
                let content = match attached.is_empty() {
                    true => json!(question),
                    false => attached.iter().cloned().chain([text]).collect(),
                };
                messages.push(json!({"role": "user", "content": content}));
                let request = json!({
                    "model": model, "messages": messages, "stream": true,
                    "temperature": flags.temperature, "max_tokens": flags.max_tokens,
                });
                match stream_answer(&client, &request).await {
                    Ok(answer) => {
                        messages.push(json!({"role": "assistant", "content": answer}));
                        attached.clear();
                    }
                    Err(error) if interactive => {
                        eprintln!("error: {error}");
                        messages.pop();
                        if !attached.is_empty() {
                            eprintln!("The files stay attached, until /clear.");
                        }
                    }
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

/// Prints the answer as it comes, and returns it. Reasoning goes to stderr.
async fn stream_answer(client: &Client, request: &Value) -> Result<String> {
    let mut answer = String::new();
    let mut out = std::io::stdout();
    let mut has_reasoned = false;
    let show = |chunk: Value| {
        let part = |name| chunk["choices"][0]["delta"][name].as_str().unwrap_or_default();
        let (reasoning, text) = (part("reasoning_content"), part("content"));
        eprint!("{}", printable(reasoning));
        if has_reasoned && answer.is_empty() && !text.is_empty() {
            eprintln!("\n");
        }
        has_reasoned |= !reasoning.is_empty();
        answer.push_str(text);
        write!(out, "{}", printable(text))?;
        Ok(out.flush()?)
    };
    client.stream("/v1/chat/completions", request, show).await?;
    writeln!(out)?;
    Ok(answer)
}
