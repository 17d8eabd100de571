"""What one request says: its prompt or chat, its output settings, and OpenAI's form of both."""
