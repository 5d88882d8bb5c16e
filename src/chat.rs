//! `trackyard chat`: each line of input is one turn.

use std::io::{IsTerminal, Write};

use anyhow::Result;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::client::{Client, printable};
use crate::flags;

pub async fn talk(flags: flags::Chat) -> Result<()> {
    let client = Client::new(flags.server)?;
    let model = client.model().await?;
    let interactive = std::io::stdin().is_terminal();
    if interactive {
        eprintln!("Talking to {model}. /clear forgets the conversation, and Ctrl-D leaves.");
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
            "/clear" => messages.clone_from(&system),
            question => {
                messages.push(json!({"role": "user", "content": question}));
                let request = json!({
                    "model": model, "messages": messages, "stream": true,
                    "temperature": flags.temperature, "max_tokens": flags.max_tokens,
                });
                match stream_answer(&client, &request).await {
                    Ok(answer) => messages.push(json!({"role": "assistant", "content": answer})),
                    Err(error) if interactive => {
                        eprintln!("error: {error}");
                        messages.pop();
                    }
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

/// Prints the answer as it comes, and returns it. Reasoning goes to stderr.
async fn stream_answer(client: &Client, request: &Value) -> Result<String> {
    let (mut answer, mut out, mut has_reasoned) = (String::new(), std::io::stdout(), false);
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
