package transport

import "context"

type plainKey struct{}

// Plain marks a context for the library's own calls of package net. In a program that sdpctl go
// has built, they would otherwise come back to the library instead of giving plain TCP.
func Plain(ctx context.Context) context.Context { return context.WithValue(ctx, plainKey{}, true) }

// IsPlain reports whether ctx has come from [Plain].
func IsPlain(ctx context.Context) bool { return ctx.Value(plainKey{}) != nil }
