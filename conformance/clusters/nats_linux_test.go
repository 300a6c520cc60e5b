package clusters

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// NATS dials a route with a fixed timeout of a second, of which RDMA gets half.
var natsServer = server{program: "nats-server", arguments: natsArguments, checkPeers: checkRoutes}

// Each member is told of the first alone, and listens on the wildcard. So the other two
// find each other only if the first has the right remote addresses to pass on.
// Compression would hide the writes from the count of TCP's bytes.
const natsConfig = `
server_name: %s
port: %d
http_port: %d
jetstream { store_dir: %q }
cluster {
	name: test
	port: %d
	routes: ["nats://%v"]
	connect_retries: 100
	compression: off
}
`

func natsArguments(t *testing.T, c *cluster, m *member) []string {
	file := filepath.Join(c.folder, m.name+".conf")
	config := fmt.Sprintf(natsConfig, m.name, m.client.Port(), m.monitor.Port(), m.dataFolder(), m.peer.Port(), c.members[0].peer)
	require.NoError(t, os.WriteFile(file, []byte(config), 0o644))
	return []string{"--config", file}
}

// routesToEach is NATS's default: a pool of three, and one for the system account.
const routesToEach = 4

func checkRoutes(t *testing.T, c *cluster, m *member) error {
	page, err := m.page(t, "/routez")
	if err != nil {
		return err
	}
	type route struct {
		Name string `json:"remote_name"`
		IP   string
	}
	var routez struct{ Routes []route }
	require.NoError(t, json.Unmarshal([]byte(page), &routez))
	got, want := map[route]int{}, map[route]int{}
	for _, r := range routez.Routes {
		got[r]++
	}
	for _, other := range c.others(m) {
		want[route{other.name, other.peer.Addr().String()}] = routesToEach
	}
	if !maps.Equal(got, want) {
		return fmt.Errorf("%s has the routes %v, and should have %v", m.name, got, want)
	}
	return nil
}

// A natsStore keeps each write as a message, in a stream with three replicas.
type natsStore struct {
	js      jetstream.JetStream
	stream  jetstream.Stream
	monitor string
}

const subjectPrefix = "writes."

func openNATS(m Member) (store, error) {
	conn, err := nats.Connect(m.Client, nats.SetCustomDialer(&dialer), nats.Timeout(testkit.Timeout),
		nats.IgnoreDiscoveredServers(), nats.MaxReconnects(-1), nats.ReconnectBufSize(-1),
		nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {})) // A failed write says enough.
	if err != nil {
		return nil, err
	}
	s := &natsStore{monitor: m.Monitor}
	if s.js, err = jetstream.New(conn); err != nil {
		return nil, err
	}
	// This fails until the members have elected a leader.
	return s, testkit.Poll(testkit.Timeout, func() (err error) {
		ctx, cancel := context.WithTimeout(context.Background(), writeTimeout)
		defer cancel()
		s.stream, err = s.js.CreateStream(ctx, jetstream.StreamConfig{
			Name: "WRITES", Subjects: []string{subjectPrefix + ">"}, Replicas: 3, Duplicates: time.Hour,
		})
		return err
	})
}

func (s *natsStore) put(ctx context.Context, key string, value []byte) error {
	_, err := s.js.Publish(ctx, subjectPrefix+key, value, jetstream.WithMsgID(key))
	return err
}

// contents reads the stream, from whichever replica NATS chooses, and requires that
// this member's own is as long.
func (s *natsStore) contents(ctx context.Context) (map[string][]byte, error) {
	page, err := get("http://" + s.monitor + "/jsz")
	if err != nil {
		return nil, err
	}
	var own struct{ Messages int }
	if err := json.Unmarshal([]byte(page), &own); err != nil {
		return nil, err
	}
	consumer, err := s.stream.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{})
	if err != nil {
		return nil, err
	}
	messages, err := consumer.Messages()
	if err != nil {
		return nil, err
	}
	defer messages.Stop()
	all := map[string][]byte{}
	for more := true; more; {
		message, err := messages.Next(jetstream.NextContext(ctx))
		if err != nil {
			return nil, err
		}
		metadata, err := message.Metadata()
		if err != nil {
			return nil, err
		}
		all[strings.TrimPrefix(message.Subject(), subjectPrefix)], more = message.Data(), metadata.NumPending > 0
	}
	if own.Messages != len(all) {
		return nil, fmt.Errorf("the stream has %d subjects, and this member's replica has %d messages", len(all), own.Messages)
	}
	return all, nil
}
