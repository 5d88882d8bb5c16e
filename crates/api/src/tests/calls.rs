//! What each family writes must pass the request's grammar, and come back as calls.

use serde_json::{Value, json};
use trackyard_grammar::Compiler;

use super::fixtures::*;
use super::harness::*;
use crate::TextModel;

const JSON: &str =
    r#"{"city": "a \"</tool_call>\" }\n€", "stops": [1, 2], "via": null, "fast": true}"#;
const CITY: &str = "a \"</tool_call>\" }\n€";

const DSML: &str = "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"route\">\n<｜DSML｜parameter name=\"city\" string=\"true\">CITY</｜DSML｜parameter>\n<｜DSML｜parameter name=\"stops\" string=\"false\">[1, 2]</｜DSML｜parameter>\n<｜DSML｜parameter name=\"via\" string=\"false\">null</｜DSML｜parameter>\n<｜DSML｜parameter name=\"fast\" string=\"false\">true</｜DSML｜parameter>\n</｜DSML｜invoke>\n<｜DSML｜invoke name=\"route_2\">\n\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>";
const GEMMA: &str = "<|tool_call>call:route{city:<|\"|>CITY<|\"|>,fast:true,stops:[1,2],via:null}<tool_call|><|tool_call>call:route_2{}<tool_call|>";

/// Each family's way to write calls, and its special tokens. A sample has two calls where the
/// format allows it, the first with `JSON` or `CITY`.
const WRITTEN: [(&str, &[&str]); 16] = [
    (
        "<tool_call>\n{\"name\": \"route\", \"arguments\": JSON}\n</tool_call>\n<tool_call>\n{\"name\": \"route_2\", \"arguments\": {}}\n</tool_call>",
        &[],
    ),
    (
        "<tool_call>\n<function=route>\n<parameter=city>\nCITY\n</parameter>\n<parameter=stops>\n[1, 2]\n</parameter>\n<parameter=via>\nnull\n</parameter>\n<parameter=fast>\ntrue\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=route_2>\n</function>\n</tool_call>",
        &[],
    ),
    (
        "<tool_call>route\n<arg_key>city</arg_key>\n<arg_value>CITY</arg_value>\n<arg_key>stops</arg_key>\n<arg_value>[1, 2]</arg_value>\n<arg_key>via</arg_key>\n<arg_value>null</arg_value>\n<arg_key>fast</arg_key>\n<arg_value>true</arg_value>\n</tool_call>\n<tool_call>route_2\n</tool_call>",
        &["<tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
    ),
    (
        "<tool_call>route<arg_key>city</arg_key><arg_value>CITY</arg_value><arg_key>stops</arg_key><arg_value>[1, 2]</arg_value><arg_key>via</arg_key><arg_value>null</arg_value><arg_key>fast</arg_key><arg_value>true</arg_value></tool_call><tool_call>route_2</tool_call>",
        &[],
    ),
    (
        "<|tool_call|>[{\"name\": \"route\", \"arguments\": JSON}, {\"name\": \"route_2\", \"arguments\": {}}]",
        &["<|tool_call|>"],
    ),
    (
        "<tool_call>[{\"name\": \"route\", \"arguments\": JSON}, {\"name\": \"route_2\", \"arguments\": {}}]",
        &["<|tool_call|>"],
    ),
    (
        "[TOOL_CALLS] [{\"name\": \"route\", \"arguments\": JSON}, {\"name\": \"route_2\", \"arguments\": {}}]",
        &["[TOOL_CALLS]"],
    ),
    (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>route\n```json\nJSON\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>route_2\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        &[],
    ),
    (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>route<｜tool▁sep｜>JSON<｜tool▁call▁end｜><｜tool▁call▁begin｜>route_2<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        &["<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>"],
    ),
    (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.route:0<|tool_call_argument_begin|>JSON<|tool_call_end|><|tool_call_begin|>functions.route_2:1<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
        &[
            "<|tool_calls_section_begin|>",
            "<|tool_call_begin|>",
            "<|tool_call_argument_begin|>",
            "<|tool_call_end|>",
        ],
    ),
    ("<|python_tag|>{\"name\": \"route\", \"parameters\": JSON}", &["<|python_tag|>"]),
    (DSML, &[]),
    (DSML, &["｜DSML｜"]),
    (GEMMA, &[]),
    (GEMMA, &["<|tool_call>", "<tool_call|>", "<|\"|>"]),
    (
        "<minimax:tool_call>\n<invoke name=\"route\">\n<parameter name=\"city\">CITY</parameter>\n<parameter name=\"stops\">[1, 2]</parameter>\n<parameter name=\"via\">null</parameter>\n<parameter name=\"fast\">true</parameter>\n</invoke>\n<invoke name=\"route_2\">\n</invoke>\n</minimax:tool_call>",
        &["<minimax:tool_call>", "</minimax:tool_call>"],
    ),
];
const HARMONY: [&str; 5] = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"];

pub struct Family {
    /// The text with which the family's template shows a call.
    sample: String,
    special: Vec<&'static str>,
}

impl Family {
    pub fn new(written: &str, special: &[&'static str]) -> Self {
        let sample =
            written.replace("route", "sample_function").replace("JSON", r#"{"sample_key": "#);
        let granite = if special == ["<|tool_call|>"] { special[0] } else { "" };
        Self { sample: format!("{granite}{sample} sample_value"), special: special.into() }
    }

    /// Returns the family at this index of [`WRITTEN`].
    pub fn at(index: usize) -> Self {
        let (written, special) = WRITTEN[index];
        Self::new(written, special)
    }

    /// Returns the families of [`WRITTEN`] whose calls have this marker.
    pub fn all_with(marker: &str) -> Vec<Self> {
        let found = WRITTEN.iter().filter(|(written, _)| written.contains(marker));
        let families: Vec<_> =
            found.map(|(written, special)| Self::new(written, special)).collect();
        assert!(!families.is_empty());
        families
    }

    fn model(&self) -> TextModel {
        let tokenizer = tokenizer_with(&self.special);
        let template = format!(
            "{{# </think> #}}{{% if not add_generation_prompt %}}sample_purpose {}{{% endif %}}\
             -{{{{ opening }}}}",
            self.sample
        );
        let config = json!({"chat_template": template, "eos_token": "</s>"});
        model(json!({"tokenizer.json": tokenizer, "tokenizer_config.json": config}))
    }

    /// Returns a server that writes `text`, and its answer, if the request's grammar allows all of
    /// that.
    pub async fn play(&self, path: &str, text: &str, body: &Value) -> Option<(Server, Value)> {
        let model = self.model();
        let tokens =
            [model.encoder.encode(text, false, &|_| Ok(())).unwrap().ids, vec![END]].concat();
        let compiler = Compiler::new(&model.spellings()).unwrap();
        let server =
            Server::with(model, Script::writing(tokens.clone()).with_large_context(), None);
        let whole = server.answer(path, body.clone()).await;
        let mut guide =
            compiler.compile(&server.generations()[0].grammar.as_ref().unwrap().lark).unwrap();
        for token in tokens {
            if guide.is_complete() {
                (token == END).then_some(())?;
                break;
            }
            (guide.allowed(&[END]).unwrap()[token as usize / 32] >> (token % 32) & 1 == 1)
                .then_some(())?;
            (token != END).then(|| guide.advance(&[token]).unwrap());
        }
        Some((server, whole))
    }

    /// Returns the choice of a chat's answer, with which a stream must agree.
    pub async fn answer(&self, text: &str, fields: Value) -> Option<Value> {
        let body = chat(merged(tools(), fields));
        let (server, mut whole) = self.play(CHAT, text, &body).await?;
        let whole = whole["choices"][0].take();
        let (chunks, message) = (server.chunks(CHAT, body).await, &whole["message"]);
        assert_eq!(
            pieces(&chunks, "/delta/content").concat(),
            message["content"].as_str().unwrap_or("")
        );
        let calls = message["tool_calls"].as_array().into_iter().flatten();
        let arguments: String =
            calls.map(|it| it["function"]["arguments"].as_str().unwrap()).collect();
        assert_eq!(pieces(&chunks, "/delta/tool_calls/0/function/arguments").concat(), arguments);
        Some(whole)
    }
}

fn tools() -> Value {
    let properties = json!({
        "city": {"type": "string"}, "stops": {"$ref": "#/$defs/stops"},
        "via": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "fast": {"type": "boolean"},
    });
    let stops = json!({"type": "array", "items": {"type": "integer", "maximum": 5}});
    let schema = json!({"properties": properties, "required": ["city"], "$defs": {"stops": stops}});
    json!({"tools": [{"function": {"name": "route", "parameters": schema}}, {"function": {"name": "route_2"}}]})
}

fn filled(written: &str) -> String {
    written.replace("JSON", JSON).replace("CITY", CITY)
}

fn assert_calls(
    choice: Option<Value>,
    written: &str,
    reasoning: Option<&str>,
    content: Option<&str>,
) {
    let choice = choice.unwrap_or_else(|| panic!("the grammar refuses {written}"));
    let message = &choice["message"];
    let calls = message["tool_calls"].as_array().unwrap().iter().map(|call| {
        let function = &call["function"];
        json!([function["name"], function["arguments"].as_str().unwrap().parse::<Value>().unwrap()])
    });
    let expected = [json!(["route", JSON.parse::<Value>().unwrap()]), json!(["route_2", {}])];
    assert_eq!(
        calls.collect::<Vec<_>>(),
        expected[..written.matches("route").count()],
        "{written}"
    );
    assert_eq!(
        [&message["reasoning_content"], &message["content"]],
        [&json!(reasoning), &json!(content)]
    );
    assert_eq!(choice["finish_reason"], "tool_calls");
}

#[tokio::test]
async fn each_family_has_its_calls_read() {
    for (written, special) in WRITTEN {
        let (family, text) = (Family::new(written, special), filled(written));
        for choice in ["auto", "required"] {
            let fields = json!({"tool_choice": choice});
            assert_calls(family.answer(&text, fields.clone()).await, written, None, None);
            // Reasoning may spell a marker, though it cannot have a special token.
            let musing = if family.special.is_empty() { "no <tool_call> yet" } else { "not yet" };
            let thought = format!("<think>\n{musing}\n</think>\n\n{text}");
            assert_calls(family.answer(&thought, fields).await, written, Some(musing), None);
        }
        if written.contains("route_2") {
            let announced = family.answer(&format!("Wait <here>.\n\n{text}"), json!({})).await;
            assert_calls(announced, written, None, Some("Wait <here>."));
        }
        let plain = family.answer("No {call} <tool ", json!({})).await.unwrap();
        assert_eq!(plain["message"], json!({"role": "assistant", "content": "No {call} <tool "}));
    }
}

#[tokio::test]
async fn qwen_coder_may_leave_out_the_tags_around_a_function() {
    let (written, whole) = (WRITTEN[1].0, filled(WRITTEN[1].0));
    let unopened = whole.replace("<tool_call>\n<function", "<function");
    let bare = unopened.replace("</function>\n</tool_call>", "</function>");
    for special in [&[][..], &["<tool_call>"]] {
        let family = Family::new(written, special);
        for text in [&whole.replacen("<tool_call>\n", "", 1), &unopened, &bare] {
            assert_calls(family.answer(text, json!({})).await, written, None, None);
            let announced = family.answer(&format!("I look.\n\n{text}"), json!({})).await;
            assert_calls(announced, written, None, Some("I look."));
            assert!(family.answer(text, json!({"tool_choice": "none"})).await.is_none());
        }
    }
}

#[tokio::test]
async fn the_grammar_refuses_what_the_request_rules_out() {
    for (written, special) in WRITTEN {
        let (family, text) = (Family::new(written, special), filled(written));
        let required = json!({"tool_choice": "required"});
        let too_high = text.replace("2]", "7]");
        assert!(family.answer(&too_high, json!({})).await.is_some());
        let mut refused = vec![
            (text.replace("route", "other"), json!({})),
            (text.clone(), json!({"tool_choice": "none"})),
            (text.clone(), json!({"tool_choice": {"function": {"name": "route_2"}}})),
            (too_high, required.clone()),
            ("No call".into(), required),
        ];
        refused.extend(
            written.contains("route_2").then(|| (text, json!({"parallel_tool_calls": false}))),
        );
        for (text, fields) in refused {
            assert!(family.answer(&text, fields.clone()).await.is_none(), "{fields} allows {text}");
        }
    }
}

#[tokio::test]
async fn a_tagged_value_of_unclear_type_may_be_a_bare_string() {
    let properties = json!({"unit": {"$ref": "#/$defs/unit"}, "any": {}, "mixed": {"type": ["string", "integer"]}});
    let schema = json!({"properties": properties, "$defs": {"unit": {"enum": ["fahrenheit"]}}});
    let values = [("unit", "fahrenheit"), ("any", "north"), ("mixed", "12")];
    let tags =
        values.map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).concat();
    let text = format!("<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>");
    let fields = json!({"tools": [{"function": {"name": "f", "parameters": schema}}]});
    let choice = Family::at(1).answer(&text, fields).await.unwrap();
    let expected = r#"{"unit": "fahrenheit", "any": "north", "mixed": 12}"#;
    assert_eq!(choice["message"]["tool_calls"][0]["function"]["arguments"], expected);
}

#[tokio::test]
async fn dsml_says_which_values_are_strings() {
    let schema = json!({"properties": {"v": {"type": ["string", "null"]}}});
    let call = |is_string: bool, value: &str| {
        format!(
            "\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"f\">\n<｜DSML｜parameter name=\"v\" string=\"{is_string}\">{value}</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
        )
    };
    for family in Family::all_with("｜DSML｜") {
        for (schema, choice) in [(&schema, "required"), (&schema, "auto"), (&json!({}), "auto")] {
            let tools = json!([{"function": {"name": "f", "parameters": schema}}]);
            let fields = json!({"tools": tools, "tool_choice": choice});
            for (is_string, expected) in [(true, r#"{"v": "null"}"#), (false, r#"{"v": null}"#)] {
                let answer = family.answer(&call(is_string, "null"), fields.clone()).await.unwrap();
                assert_eq!(answer["message"]["tool_calls"][0]["function"]["arguments"], expected);
                assert_eq!(answer["message"]["content"], Value::Null);
            }
            assert!(family.answer(&call(false, "word"), fields).await.is_none());
        }
    }
}

#[tokio::test]
async fn gemma_reasons_on_its_thought_channel_before_a_call_or_a_format() {
    let special = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>"];
    for special in [&[][..], &special] {
        let family = Family::new(&format!("{GEMMA}<channel|>"), special);
        for (opening, before, reasoning) in [
            ("", "<|channel>thought\nhm\n<channel|>", Some("hm")),
            ("", "<|channel>thought\n<channel|>", None),
            ("<|channel>thought\n", "hm<channel|>", Some("hm")),
            ("<|channel>thought\n<channel|>", "", None),
        ] {
            let with = |more| merged(json!({"chat_template_kwargs": {"opening": opening}}), more);
            for choice in ["auto", "required"] {
                let text = format!("{before}{}", filled(GEMMA));
                let answer = family.answer(&text, with(json!({"tool_choice": choice}))).await;
                assert_calls(answer, GEMMA, reasoning, None);
            }
            let format = json!({"response_format": {"type": "json_object"}});
            for fields in [with(json!({"tools": []})), with(json!({}))] {
                let fields = merged(fields, format.clone());
                let answer = family.answer(&format!("{before}{{}}"), fields.clone()).await.unwrap();
                let message = &answer["message"];
                assert_eq!(message["reasoning_content"], json!(reasoning));
                assert_eq!(message["content"], "{}");
                assert!(family.answer(&format!("{before}no"), fields).await.is_none());
            }
        }
    }
}

#[tokio::test]
async fn a_recursive_schema_is_enforced_in_tags() {
    let node = |target| json!({"properties": {"next": {"$ref": target}}, "additionalProperties": false, "x-note": 1});
    for schema in [node("#"), json!({"$defs": {"N": node("#/$defs/N")}, "$ref": "#/$defs/N"})] {
        let fields =
            json!({"tools": [{"function": {"name": "f", "parameters": schema, "strict": true}}]});
        for (value, fits) in [(r#"{"next": {}}"#, true), (r#"{"other": {}}"#, false)] {
            let text = format!(
                "<tool_call>\n<function=f>\n<parameter=next>\n{value}\n</parameter>\n</function>\n</tool_call>"
            );
            assert_eq!(Family::at(1).answer(&text, fields.clone()).await.is_some(), fits);
        }
    }
}

#[tokio::test]
async fn harmony_has_the_name_in_either_place_of_a_header() {
    let family = Family::new(" to=functions.", &HARMONY);
    let opening = json!({"chat_template_kwargs": {"opening": "<|start|>assistant"}});
    let analysis = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant";
    for header in [
        " to=functions.route<|channel|>commentary json",
        "<|channel|>commentary to=functions.route <|constrain|>json",
    ] {
        let call = format!("{header}<|message|>{JSON}");
        assert_calls(family.answer(&call, opening.clone()).await, "route", None, None);
        let answer = family.answer(&format!("{analysis}{call}"), opening.clone()).await;
        assert_calls(answer, "route", Some("hm"), None);
    }
    let fields = merged(opening, json!({"response_format": {"type": "json_object"}}));
    let last = |text| format!("{analysis}<|channel|>final<|message|>{text}");
    assert_eq!(
        family.answer(&last("{}"), fields.clone()).await.unwrap()["message"]["content"],
        "{}"
    );
    assert!(family.answer(&last("no"), fields).await.is_none());
}

#[tokio::test]
async fn a_response_format_binds_the_answer_and_not_the_reasoning() {
    let json = |opening| json!({"response_format": {"type": "json_object"}, "chat_template_kwargs": {"opening": opening}});
    for special in [&[][..], &["<think>", "</think>"]] {
        let family = Family::new(WRITTEN[0].0, special);
        for (opening, before) in
            [("", ""), ("", "\n<think>a</think>\n"), ("<think>\n", "a\n</think>\n\n")]
        {
            let answer =
                family.answer(&format!("{before}{{\"<tool_call>\": 1}}"), json(opening)).await;
            assert_eq!(answer.unwrap()["message"]["content"], "{\"<tool_call>\": 1}");
            let call =
                family.answer(&format!("{before}{}", filled(WRITTEN[0].0)), json(opening)).await;
            assert_eq!(call.unwrap()["finish_reason"], "tool_calls");
            for wrong in ["text".into(), format!("{{{}}}", " ".repeat(30)), "{\n\n\n}".into()] {
                assert!(family.answer(&format!("{before}{wrong}"), json(opening)).await.is_none());
            }
        }
    }
}
