"""The conversation of `tokentape demo`: what its agent sends, and what `tiny-demo` replies."""

AGENT = {
    "tools": [
        {
            "type": "function",
            "function": {
                "name": "forecast",
                "description": "Today's weather.",
                "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
            },
        }
    ],
    "questions": ["Do I need an umbrella in Oslo?", "And a coat?"],
    "tool_results": {"forecast": "rain, 4 C"},
}

SCRIPT = [
    [
        "<think>I should look it up.</think>",
        '<tool_call>{"name": "forecast", "arguments": {"city": "Oslo"}}</tool_call>',
    ],
    ["<think>Rain means yes.</think>", "Yes, it will rain."],
    ["<think>4 C is cold.</think>", "Yes, a warm one."],
]
