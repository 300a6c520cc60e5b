package main

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"unicode"

	"github.com/sdpnet/sdpnet/sdp"
)

// settingsErr returns the complaint that package sdp has about an SDP_ variable.
// A dial makes it before it notices that it was cancelled, and sends nothing.
func settingsErr() error {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	dialer := sdp.Dialer{Transports: []sdp.Transport{sdp.TCP}}
	if _, err := dialer.DialContext(ctx, "tcp", "127.0.0.1:0"); !errors.Is(err, context.Canceled) {
		return usagef("%s", explain(err))
	}
	return nil
}

// allows reports whether a variable that holds a list leaves any of the names allowed.
// It repeats the syntax of package sdp, and a test holds the two together.
func allows(variable string, names ...string) bool {
	isPadding := func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune("\"'\ufeff", r) }
	value := strings.ToLower(strings.TrimFunc(os.Getenv(variable), isPadding))
	if value == "" || value == "auto" || value == "default" {
		return true
	}
	list := strings.FieldsFunc(value, func(r rune) bool { return r == ',' || r == ';' || isPadding(r) })
	return slices.ContainsFunc(names, func(name string) bool { return slices.Contains(list, strings.ToLower(name)) })
}
