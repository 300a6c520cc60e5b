package agent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/rpc"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// CommandLine returns the command that starts an agent in a guest, with its
// mailbox in a folder that the guest shares.
func CommandLine(t testing.TB, folder string) []string {
	return []string{"env", variable + "=" + folder, Self(t).Path}
}

// ShellQuote joins words into one of the commands that "guest/run --pair" takes.
func ShellQuote(words ...string) string {
	var quoted []string
	for _, word := range words {
		quoted = append(quoted, "'"+strings.ReplaceAll(word, "'", `'\''`)+"'")
	}
	return strings.Join(quoted, " ")
}

// Connect returns a client of the agent whose mailbox is in folder. The agent
// need not have started yet. The connection ends with ctx, or with the test.
func Connect(ctx context.Context, t testing.TB, folder string) *Client {
	c := &Client{rpc.NewClient(newMailbox(ctx, folder, replyFiles, commandFiles))}
	t.Cleanup(func() { _ = c.rpc.Close() })
	return c
}

// The files of each direction have one of these names, followed by a number.
const (
	commandFiles = "command"
	replyFiles   = "reply"
)

// Polling a shared folder costs a guest much processor time, so the pause between
// polls grows while nothing arrives.
const (
	shortestPause = 5 * time.Millisecond
	longestPause  = 100 * time.Millisecond
)

// A mailbox is one end of a byte stream through a folder. Each Write is a file
// that appears whole, so nothing depends on how a guest caches a growing one.
type mailbox struct {
	ctx            context.Context // ends the stream
	cancel         context.CancelFunc
	in, out        string
	taken, written int
	unread         bytes.Buffer
}

func newMailbox(ctx context.Context, folder, in, out string) *mailbox {
	m := &mailbox{in: filepath.Join(folder, in), out: filepath.Join(folder, out)}
	m.ctx, m.cancel = context.WithCancel(ctx)
	return m
}

func (m *mailbox) Read(p []byte) (int, error) {
	for start := time.Now(); m.unread.Len() == 0; {
		data, err := os.ReadFile(fmt.Sprint(m.in, m.taken))
		switch {
		case err == nil:
			m.taken++
			m.unread.Write(data)
		case !errors.Is(err, fs.ErrNotExist):
			return 0, err
		case m.ctx.Err() != nil:
			return 0, io.EOF
		default:
			select {
			case <-time.After(min(shortestPause+time.Since(start)/8, longestPause)):
			case <-m.ctx.Done():
			}
		}
	}
	return m.unread.Read(p)
}

func (m *mailbox) Write(p []byte) (int, error) {
	if err := os.WriteFile(m.out, p, 0o644); err != nil {
		return 0, err
	}
	if err := os.Rename(m.out, fmt.Sprint(m.out, m.written)); err != nil {
		return 0, err
	}
	m.written++
	return len(p), nil
}

func (m *mailbox) Close() error {
	m.cancel()
	return nil
}
