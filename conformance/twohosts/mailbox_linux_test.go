package twohosts

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

// Looking for mail is dear in a guest, so a quiet mailbox looks less often.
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
		letter, err := os.ReadFile(fmt.Sprint(m.in, m.taken))
		switch {
		case err == nil:
			m.taken++
			m.unread.Write(letter)
		case !errors.Is(err, fs.ErrNotExist):
			return 0, err
		case m.ctx.Err() != nil:
			return 0, io.EOF
		default:
			time.Sleep(min(shortestPause+time.Since(start)/8, longestPause))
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
