import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.streaming.DataStreamWriter;
import org.apache.spark.sql.streaming.Trigger;

/**
 * Runs one tab-separated command for each line of standard input, and prints {@code ok RESULT} or
 * {@code error MESSAGE}.
 *
 * <pre>
 * sql     STATEMENT                                            prints the first column as a JSON array
 * stream  STATEMENT INPUT FILES_PER_BATCH FORMAT SINK CHECKPOINT   processes the available input
 * </pre>
 *
 * <p>A streaming statement reads the view {@code input}, whose column {@code value} has the numbers in INPUT,
 * or the view {@code unique_input}, which drops its duplicates.
 */
public final class SinkQueries {
    private SinkQueries() {}

    public static void main(String[] args) throws Exception {
        SparkSession spark = SparkSession.builder().getOrCreate();
        BufferedReader commands = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        for (String line = commands.readLine(); line != null; line = commands.readLine()) {
            String[] fields = line.split("\t");
            try {
                String result = fields[0].equals("sql") ? runSql(spark, fields[1]) : runStream(spark, fields);
                System.out.println("ok " + result);
            } catch (Exception failure) {
                System.out.println("error " + failure.toString().replace('\n', ' '));
            }
        }
        spark.stop();
    }

    private static String runSql(SparkSession spark, String statement) {
        return spark.sql(statement).collectAsList().stream().map(row -> row.get(0)).toList().toString();
    }

    private static String runStream(SparkSession spark, String[] fields) throws Exception {
        spark.readStream()
                .schema("value long")
                .option("maxFilesPerTrigger", fields[3])
                .csv(fields[2])
                .createOrReplaceTempView("input");
        spark.table("input").dropDuplicates().createOrReplaceTempView("unique_input");
        DataStreamWriter<Row> writer = spark.sql(fields[1])
                .writeStream()
                .format(fields[4])
                .outputMode(fields[1].contains("count(") ? "complete" : "append")
                .option("checkpointLocation", fields[6])
                .trigger(Trigger.AvailableNow());
        (fields[4].equals("iceberg") ? writer.toTable(fields[5]) : writer.start(fields[5])).awaitTermination();
        return "[]";
    }
}
