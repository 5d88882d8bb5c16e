//! Gemma's notation for arguments must allow just the values that fit, and come back as JSON.

use serde_json::{Value, json};

use super::calls::Family;
use super::harness::*;

/// Checks texts for a function's arguments, in which a backtick stands for Gemma's delimiter.
async fn check(function: Value, allowed: &[(&str, Value)], refused: &[&str]) {
    let fields = json!({"tools": [{"function": merged(function, json!({"name": "f"}))}]});
    let call =
        |text: &str| format!("<|tool_call>call:f{}<tool_call|>", text.replace('`', "<|\"|>"));
    for family in Family::all_with("<|tool_call>") {
        for (text, expected) in allowed {
            let choice = family.answer(&call(text), fields.clone()).await.expect(text);
            let arguments = &choice["message"]["tool_calls"][0]["function"]["arguments"];
            assert_eq!(arguments.as_str().unwrap().parse::<Value>().unwrap(), *expected);
        }
        for text in refused {
            assert!(family.answer(&call(text), fields.clone()).await.is_none(), "{text}");
        }
    }
}

fn strict(schema: Value) -> Value {
    json!({"parameters": schema, "strict": true})
}

/// Checks texts for the value of a function's only parameter.
async fn check_value(schema: Value, allowed: &[(&str, Value)], refused: &[&str]) {
    let function = strict(json!({"properties": {"v": schema}, "required": ["v"]}));
    for (text, value) in allowed {
        check(function.clone(), &[(&format!("{{v:{text}}}"), json!({"v": value}))], &[]).await;
    }
    for text in refused {
        check(function.clone(), &[], &[&format!("{{v:{text}}}")]).await;
    }
}

#[tokio::test]
async fn arguments_that_are_not_enforced_are_any_object() {
    let nested = json!({"é\\": [{"a": -1.5e3}, [], "}\"\\n<|", null], "b:c": {}, "d": ""});
    let allowed =
        [("{}", json!({})), ("{é\\:[{a:-1.5e3},[],`}\"\\n<|`,null],`b:c`:{},d:``}", nested)];
    check(json!({}), &allowed, &["[]", "{a}", "{a:b}", "{a:1,}", "{a:`b}", "{a:`b`c`}", "{a:01}"])
        .await;
}

#[tokio::test]
async fn properties_come_sorted_and_only_optional_ones_may_be_missing() {
    let number = json!({"type": "integer"});
    let properties = json!({"c": number, "B": number, "a": number, "d e": number, "no": false});
    let allowed = [
        ("{B:1}", json!({"B": 1})),
        ("{a:1,B:2,c:3}", json!({"a": 1, "B": 2, "c": 3})),
        ("{B:1,`d e`:2}", json!({"B": 1, "d e": 2})),
    ];
    let refused = ["{}", "{a:1}", "{c:1,B:1}", "{B:1,B:1}", "{,B:1}", "{B:1,no:1}", "{B:1.5}"];
    check(strict(json!({"properties": properties, "required": ["B"]})), &allowed, &refused).await;
    check(json!({"strict": true}), &[("{}", json!({}))], &["{a:1}"]).await;
}

#[tokio::test]
async fn lengths_counts_and_choices_are_enforced() {
    let text = json!({"type": ["string", "null"], "minLength": 1, "maxLength": 2});
    let allowed = [("`€\n`", json!("€\n")), ("`<`", json!("<")), ("null", json!(null))];
    check_value(text, &allowed, &["``", "`abc`", "1"]).await;
    let list =
        json!({"type": "array", "items": {"enum": ["a", "ab", 1]}, "minItems": 1, "maxItems": 2});
    let allowed = [("[`ab`,1]", json!(["ab", 1])), ("[`a`]", json!(["a"]))];
    check_value(list, &allowed, &["[]", "[1,1,1]", "[`b`]", "[12]"]).await;
    let map = json!({"type": "object", "additionalProperties": {"type": "number", "maximum": 2}});
    check_value(map, &[("{x:1.5,y:-3}", json!({"x": 1.5, "y": -3}))], &["{x:3}", "{x:``}"]).await;
    check_value(json!({"type": "string", "enum": ["a", 1]}), &[("\"a\"", json!("a"))], &["1"])
        .await;
}

#[tokio::test]
async fn a_string_with_a_large_bound_may_hold_the_start_of_a_delimiter() {
    let text = "<<|<|\"<|\"|<|\"|x";
    for most in [400, 100_000] {
        let schema = json!({"type": "string", "minLength": 10, "maxLength": most});
        check_value(schema, &[(&format!("`{text}`"), json!(text))], &["`short`"]).await;
    }
}

#[tokio::test]
async fn each_case_of_a_union_keeps_its_own_properties() {
    let case = |kind, value| json!({"properties": {"k": kind, "v": value}, "required": ["k", "v"]});
    let cases = [
        case(json!({"const": "n"}), json!({"type": "integer"})),
        case(json!({"type": "string"}), json!({"type": "boolean"})),
        json!({"type": "object", "minProperties": 1, "maxProperties": 1}),
    ];
    let allowed = [
        ("{k:`n`,v:1}", json!({"k": "n", "v": 1})),
        ("{k:`n`,v:true}", json!({"k": "n", "v": true})),
        (r#"{"x": 1}"#, json!({"x": 1})),
    ];
    check_value(json!({"anyOf": cases}), &allowed, &["{k:`m`,v:1}", "{}"]).await;
}

#[tokio::test]
async fn a_value_with_another_keyword_is_written_as_json() {
    let pattern = json!({"type": "string", "pattern": "^a.*$"});
    check_value(pattern, &[(r#""a\"},""#, json!("a\"},"))], &["`a`", "\"b\""]).await;
    let whole = json!({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]});
    check(strict(whole), &[(r#"{"b": [1, "]"]}"#, json!({"b": [1, "]"]}))], &["{}"]).await;
}

#[tokio::test]
async fn a_schema_may_be_recursive() {
    let node = |target| json!({"properties": {"next": {"$ref": target}}});
    for schema in [node("#"), json!({"$defs": {"N": node("#/$defs/N")}, "$ref": "#/$defs/N"})] {
        let allowed = [("{next:{next:{}}}", json!({"next": {"next": {}}}))];
        check(strict(schema), &allowed, &["{next:{other:{}}}", "{next:1}"]).await;
    }
}
