package programs

import (
	"bytes"
	"crypto/ed25519"
	"errors"
	"io"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/ssh"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

func newSigner(t *testing.T) ssh.Signer {
	_, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	signer, err := ssh.NewSignerFromKey(private)
	require.NoError(t, err)
	return signer
}

// serveSSH serves one client, whose sessions all echo.
func serveSSH(t *testing.T, ln net.Listener, config *ssh.ServerConfig) {
	c, err := ln.Accept()
	if !assert.NoError(t, err) {
		return
	}
	defer c.Close()
	_, channels, requests, err := ssh.NewServerConn(c, config)
	if !assert.NoError(t, err) {
		return
	}
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { ssh.DiscardRequests(requests) })
	for offer := range channels {
		wg.Go(func() { assert.NoError(t, echoSession(offer)) })
	}
}

func echoSession(offer ssh.NewChannel) error {
	ch, requests, err := offer.Accept()
	if err != nil {
		return err
	}
	defer ch.Close()
	exec, ok := <-requests
	if !ok {
		return errors.New("the session ended before its command")
	}
	if err := exec.Reply(true, nil); err != nil {
		return err
	}
	if _, err := io.Copy(ch, ch); err != nil {
		return err
	}
	_, err = ch.SendRequest("exit-status", false, ssh.Marshal(struct{ Status uint32 }{0}))
	return err
}

func TestSSH(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		hostKey, userKey := newSigner(t), newSigner(t)
		config := &ssh.ServerConfig{
			PublicKeyCallback: func(_ ssh.ConnMetadata, key ssh.PublicKey) (*ssh.Permissions, error) {
				if !bytes.Equal(key.Marshal(), userKey.PublicKey().Marshal()) {
					return nil, errors.New("unknown key")
				}
				// This rule admits only a *net.TCPAddr with the right IP address.
				return &ssh.Permissions{CriticalOptions: map[string]string{"source-address": n.host}}, nil
			},
		}
		config.AddHostKey(hostKey)
		ln := n.listen()
		defer ln.Close() // ends Accept if the dial fails
		n.background(func() { serveSSH(t, ln, config) })

		c, err := n.dial(n.ctx, "tcp", ln.Addr().String())
		require.NoError(t, err)
		defer c.Close()
		// No low RekeyThreshold: package ssh can deadlock, on TCP too, when a
		// channel closes during a change of keys.
		conn, channels, requests, err := ssh.NewClientConn(c, ln.Addr().String(), &ssh.ClientConfig{
			User:            "test",
			Auth:            []ssh.AuthMethod{ssh.PublicKeys(userKey)},
			HostKeyCallback: ssh.FixedHostKey(hostKey.PublicKey()),
		})
		require.NoError(t, err)
		client := ssh.NewClient(conn, channels, requests)

		concurrently(4, func(i int) {
			session, err := client.NewSession()
			if !assert.NoError(t, err) {
				return
			}
			defer session.Close()
			p := testkit.Pattern(i, bulk()/4)
			session.Stdin = bytes.NewReader(p)
			got, err := session.Output("echo")
			assert.NoError(t, err)
			assert.Equal(t, digest(p), digest(got))
		})
		assert.NoError(t, client.Close())
	})
}
