"""From prompts to scored episodes. It sees the engines only through `protocol.Engines`."""
