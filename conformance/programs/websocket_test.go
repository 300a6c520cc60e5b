package programs

import (
	"net/http"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// echoMessages returns the error that ends the conversation.
func echoMessages(w http.ResponseWriter, r *http.Request) error {
	ws, err := new(websocket.Upgrader).Upgrade(w, r, nil)
	if err != nil {
		return err
	}
	defer ws.Close()
	// The default handlers give up on a reply after a second.
	ws.SetPingHandler(func(data string) error {
		return ws.WriteControl(websocket.PongMessage, []byte(data), time.Now().Add(testkit.Timeout))
	})
	ws.SetCloseHandler(func(code int, _ string) error {
		return ws.WriteControl(websocket.CloseMessage, websocket.FormatCloseMessage(code, ""), time.Now().Add(testkit.Timeout))
	})
	for {
		kind, p, err := ws.ReadMessage()
		if err != nil {
			return err
		}
		if err := ws.WriteMessage(kind, p); err != nil {
			return err
		}
	}
}

// dialWebSocket returns a client of echoMessages, and that handler's result.
func (n *network) dialWebSocket() (*websocket.Conn, <-chan error) {
	ended := make(chan error, 1)
	addr := n.serveHTTP(func(w http.ResponseWriter, r *http.Request) { ended <- echoMessages(w, r) })
	dialer := websocket.Dialer{NetDialContext: n.dial}
	ws, resp, err := dialer.DialContext(n.ctx, "ws://"+addr, nil)
	require.NoError(n.t, err)
	require.NoError(n.t, resp.Body.Close())
	return ws, ended
}

func TestWebSocket(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		ws, ended := n.dialWebSocket()
		defer ws.Close()
		var pong string
		ws.SetPongHandler(func(data string) error {
			pong = data
			return nil
		})
		require.NoError(t, ws.WriteMessage(websocket.PingMessage, []byte("ping")))
		for i, size := range []int{0, 1, 125, 126, 65535, 65536, bulk()} {
			p := testkit.Pattern(i, size)
			require.NoError(t, ws.WriteMessage(websocket.BinaryMessage, p))
			_, got, err := ws.ReadMessage()
			require.NoError(t, err)
			require.Equal(t, digest(p), digest(got))
		}
		assert.Equal(t, "ping", pong)

		// The server closes the connection straight after its close frame.
		require.NoError(t, ws.WriteMessage(websocket.CloseMessage, websocket.FormatCloseMessage(websocket.CloseGoingAway, "")))
		for _, err := range []error{wait(n, ended, "the handler to end"), nextError(ws)} {
			assert.True(t, websocket.IsCloseError(err, websocket.CloseGoingAway), "got %v", err)
		}
	})
}

func nextError(ws *websocket.Conn) error {
	_, _, err := ws.ReadMessage()
	return err
}

// The library gives this close code only for a bare io.EOF.
func TestWebSocketWithoutCloseFrame(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		ws, ended := n.dialWebSocket()
		require.NoError(t, ws.Close())
		err := wait(n, ended, "the handler to end")
		assert.True(t, websocket.IsCloseError(err, websocket.CloseAbnormalClosure), "got %v", err)
	})
}
