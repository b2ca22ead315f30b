import java.util.Objects;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.configuration.ConfigOptions;
import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.TableEnvironment;

/**
 * A streaming SQL job that reads orders and customers from Kafka, deduplicates the orders, and writes two aggregations
 * to Kafka exactly once. {@code tests/harness/flink_sql.py} writes the input and checks the output.
 *
 * <p>The job ignores its arguments. The setting {@code orders-sql.bootstrap-servers} gives the broker's address.
 */
public final class OrdersSql {
    private static final ConfigOption<String> BOOTSTRAP_SERVERS =
            ConfigOptions.key("orders-sql.bootstrap-servers").stringType().noDefaultValue();

    private static final String SOURCE_OPTIONS =
            "'connector' = 'kafka', 'format' = 'json', 'scan.startup.mode' = 'earliest-offset'";

    private static final String ORDERS_COLUMNS = """
            order_id STRING, customer_id STRING, product_id INT, amount BIGINT, note STRING, order_time_ms BIGINT,
            order_time AS TO_TIMESTAMP_LTZ(order_time_ms, 3),
            arrival_time AS PROCTIME(),
            WATERMARK FOR order_time AS order_time - INTERVAL '1' SECOND""";

    private static final String CUSTOMER_TOTALS_COLUMNS = """
            customer_id STRING, order_count BIGINT, total_amount BIGINT, last_order_id STRING, last_digest STRING,
            PRIMARY KEY (customer_id) NOT ENFORCED""";

    private static final String PRODUCT_WINDOWS_COLUMNS =
            "window_start TIMESTAMP(3), product_id INT, order_count BIGINT, total_amount BIGINT";

    private static final String CREATE_UNIQUE_ORDERS = """
            CREATE TEMPORARY VIEW unique_orders AS
            SELECT order_id, customer_id, product_id, amount, note, order_time
            FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY order_id ORDER BY arrival_time) AS row_index FROM orders)
            WHERE row_index = 1""";

    // Each joined order updates its customer's row once, and LAST_VALUE identifies that order in the output. The
    // digest reads both sides of the join, so the planner cannot prune `note` from the join's state.
    private static final String INSERT_CUSTOMER_TOTALS = """
            INSERT INTO customer_totals
            SELECT o.customer_id, COUNT(*), SUM(o.amount), LAST_VALUE(o.order_id), LAST_VALUE(MD5(o.note || c.address))
            FROM (SELECT order_id, customer_id, amount, note FROM unique_orders) AS o
            JOIN customers AS c ON o.customer_id = c.customer_id
            GROUP BY o.customer_id""";

    private static final String INSERT_PRODUCT_WINDOWS = """
            INSERT INTO product_windows
            SELECT window_start, product_id, COUNT(*), SUM(amount)
            FROM TABLE(TUMBLE(TABLE unique_orders, DESCRIPTOR(order_time), INTERVAL '10' SECOND))
            GROUP BY window_start, window_end, product_id""";

    private OrdersSql() {}

    public static void main(String[] args) {
        TableEnvironment env = TableEnvironment.create(EnvironmentSettings.inStreamingMode());
        env.getConfig()
                .set("pipeline.name", "orders-sql")
                .set("table.local-time-zone", "UTC")
                // Otherwise, each INSERT gets its own source and deduplication of the orders.
                .set("table.optimizer.reuse-optimize-block-with-digest-enabled", "true");

        createTable(env, "orders", ORDERS_COLUMNS, SOURCE_OPTIONS);
        createTable(env, "customers", "customer_id STRING, address STRING", SOURCE_OPTIONS);
        createSink(env, "customer_totals", CUSTOMER_TOTALS_COLUMNS,
                "'connector' = 'upsert-kafka', 'key.format' = 'json', 'value.format' = 'json'");
        createSink(env, "product_windows", PRODUCT_WINDOWS_COLUMNS, "'connector' = 'kafka', 'format' = 'json'");
        env.executeSql(CREATE_UNIQUE_ORDERS);
        env.createStatementSet().addInsertSql(INSERT_CUSTOMER_TOTALS).addInsertSql(INSERT_PRODUCT_WINDOWS).execute();
    }

    private static void createSink(TableEnvironment env, String name, String columns, String options) {
        // The connector's default transaction timeout of one hour exceeds the broker's maximum of 15 minutes.
        createTable(env, name, columns, """
                %s, 'sink.delivery-guarantee' = 'exactly-once', 'sink.transactional-id-prefix' = '%s',
                'properties.transaction.timeout.ms' = '600000'""".formatted(options, name));
    }

    /** Creates a table on the Kafka topic that has the same {@code name}. */
    private static void createTable(TableEnvironment env, String name, String columns, String options) {
        String servers = Objects.requireNonNull(
                env.getConfig().get(BOOTSTRAP_SERVERS), BOOTSTRAP_SERVERS.key() + " is not set");
        env.executeSql("CREATE TEMPORARY TABLE %s (%s) WITH ('topic' = '%s', 'properties.bootstrap.servers' = '%s', %s)"
                .formatted(name, columns, name, servers, options));
    }
}
